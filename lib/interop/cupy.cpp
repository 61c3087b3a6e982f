// The `malloc` of CuPy's default pool, and the object that owns each array's block.
//
// They are native for two reasons: an array takes only a microsecond to make, and a memory hook
// expects to find the program's own line at the top of the stack. _cupy.py does all that is rare.

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <utility>

#include <quarry/detail/frameworks.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "interop/c_status.hpp"
#include "interop/python_api.hpp"
#include "platform/stream_state.hpp"
#include "support/arithmetic.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {

/// The objects of CuPy and of _cupy.py that are used here, as `_LINKS` lists them.
struct CupyLinks {
  PyObject* base_memory;
  PyObject* memory_pointer;
  PyObject* own_malloc;
  PyObject* get_device;
  PyObject* get_current_stream;
  PyObject* has_memory_hooks;
  PyObject* get_memory_hooks;
  PyObject* open_streams;
  PyObject* open_stream;
  PyObject* enforce_limit;
  PyObject* handle_failure;
};

/// The figures that CuPy's own pool would have for one stream. Quarry's cache also serves other
/// libraries, and grows in large steps, so its figures are not those that programs expect here.
struct CupyFigures {
  /// Counts a block as used. Returns whether the free bytes covered it.
  bool take(std::size_t bytes) noexcept {
    std::size_t free = free_bytes;
    while (free >= bytes && !free_bytes.compare_exchange_weak(free, free - bytes)) {
    }
    used_bytes += bytes;
    return free >= bytes;
  }

  std::atomic<std::size_t> used_bytes;
  std::atomic<std::size_t> free_bytes;
  std::atomic<std::size_t> used_blocks;
  std::atomic<std::size_t> acquired_blocks;  ///< Those that the free bytes did not cover.
};

/// One of CuPy's stream objects on one device.
struct CupyStream {
  int device;
  cudaStream_t handle;
  CupyFigures& figures;            ///< Shared by all that have this handle.
  std::optional<Stream> stream{};  ///< Empty for the per-thread one, which each thread looks up.
  bool is_kept_alive = false;      ///< If so, Python destroys it right after it is closed.
  std::atomic<std::size_t> blocks{0};
};

namespace {

using python::call;
using python::Object;
using python::own;

/// CuPy counts a block as the next multiple of this size.
constexpr std::size_t cupy_rounding = 512;

CupyLinks cupy;
std::size_t object_header_bytes = 0;
PyObject* array_memory_type = nullptr;

/// The fields of CuPy's `BaseMemory`, which a program may overwrite, and then those of our
/// subclass.
struct ArrayMemory {
  void* ptr;
  std::size_t size;
  int device_id;

  void* block;
  std::size_t rounded_bytes;
  CupyStream* stream;
};

ArrayMemory& memory_of(PyObject* object) {
  return python::field_at<ArrayMemory>(object, object_header_bytes);
}

/// This thread's memory hooks.
class MemoryHooks {
 public:
  using Fields = std::initializer_list<std::pair<const char*, std::size_t>>;

  MemoryHooks() {
    if (PyObject_IsTrue(call(cupy.has_memory_hooks).get()) == 0) return;
    const Object by_name = call(cupy.get_memory_hooks);
    if (PyObject_IsTrue(by_name.get()) != 0) hooks_ = own(PyMapping_Values(by_name.get()));
  }

  /// Calls `method` of each, with the fields as keyword arguments.
  void tell(const char* method, Fields fields) const {
    if (hooks_ == nullptr) return;
    const Object arguments = own(PyTuple_New(0));
    const Object keywords = own(PyDict_New());
    for (const auto& [name, number] : fields) {
      const Object value = own(PyLong_FromSize_t(number));
      if (PyDict_SetItemString(keywords.get(), name, value.get()) != 0) throw python::Exception();
    }
    for (ssize_t index = 0; index < PyList_Size(hooks_.get()); ++index) {
      const Object bound = own(PyObject_GetAttrString(PyList_GetItem(hooks_.get(), index), method));
      own(python::call_or_stop(PyObject_Call, bound.get(), arguments.get(), keywords.get()));
    }
  }

 private:
  Object hooks_;
};

/// Like Python's `try` and `finally`.
void try_finally(const auto& work, const auto& last) {
  try {
    work();
  } catch (const python::Exception&) {
    last();
    throw;
  }
  last();
}

std::size_t number_of(const void* pointer) { return reinterpret_cast<std::uintptr_t>(pointer); }

/// `stream` must be kept until the result has counted a block, or it may be closed.
CupyStream& open_stream(PyObject* stream, PyObject* device) {
  const Object key = own(PyLong_FromSize_t(number_of(stream) * max_gpus + PyLong_AsSize_t(device)));
  PyObject* known = PyDict_GetItem(cupy.open_streams, key.get());
  const Object opened = known == nullptr ? call(cupy.open_stream, key.get(), stream) : nullptr;
  return *reinterpret_cast<CupyStream*>(PyLong_AsSize_t(known != nullptr ? known : opened.get()));
}

void allocate_block(ArrayMemory& memory) {
  CupyStream& on = *memory.stream;
  const auto allocate = [&] {
    const python::Unlocked unlocked;
    const auto request = [&](const Stream& stream) {
      memory.block =
          allocate_raw(framework_binding(on.device), memory.size, default_alignment, stream);
    };
    if (on.stream) return request(*on.stream);
    request(framework_stream(Framework::cupy, on.device, on.handle, StreamLifetime::unknown));
  };
  for (int failures = 0; const quarry_status status = status_of_call(allocate); ++failures) {
    own(python::call_or_stop(PyObject_CallFunction, cupy.handle_failure, "iin", status, failures,
                             memory.rounded_bytes));
  }
  memory.ptr = memory.block;
  ++on.blocks;
  ++on.figures.used_blocks;
}

/// Allocates the block, and counts it in the figures.
void acquire_block(ArrayMemory& memory, const MemoryHooks& hooks) {
  CupyFigures& figures = memory.stream->figures;
  const std::size_t bytes = memory.rounded_bytes;
  const std::size_t device = memory.device_id;
  const bool was_free = figures.take(bytes);
  const AtScopeEnd uncount_a_failure([&] {
    if (memory.block == nullptr) figures.used_bytes -= bytes;
  });
  if (was_free) return allocate_block(memory);
  call(cupy.enforce_limit, own(PyLong_FromSize_t(bytes)).get());
  hooks.tell("alloc_preprocess", {{"device_id", device}, {"mem_size", bytes}});
  try_finally(
      [&] {
        allocate_block(memory);
        ++figures.acquired_blocks;
      },
      [&] {
        hooks.tell(
            "alloc_postprocess",
            {{"device_id", device}, {"mem_size", bytes}, {"mem_ptr", number_of(memory.ptr)}});
      });
}

PyObject* pool_malloc(PyObject* pool, PyObject* arguments, PyObject* keywords) try {
  ssize_t size = 0;
  constexpr std::array<const char*, 2> names{"size", nullptr};
  if (PyArg_ParseTupleAndKeywords(arguments, keywords, "n:malloc", names.data(), &size) == 0) {
    return nullptr;
  }
  if (size <= 0) return call(cupy.own_malloc, pool, own(Py_BuildValue("n", size)).get()).release();

  const Object ordinal = call(cupy.get_device);
  const Object current_stream = call(cupy.get_current_stream, ordinal.get());
  CupyStream& stream = open_stream(current_stream.get(), ordinal.get());
  const Object owner = own(PyType_GenericAlloc(array_memory_type, 0));
  ArrayMemory& memory = memory_of(owner.get());
  memory.size = size;
  memory.device_id = stream.device;
  memory.rounded_bytes = round_up(memory.size, cupy_rounding);
  memory.stream = &stream;

  const std::size_t device = stream.device;
  const MemoryHooks hooks;
  hooks.tell("malloc_preprocess",
             {{"device_id", device}, {"size", memory.size}, {"mem_size", memory.rounded_bytes}});
  try_finally([&] { acquire_block(memory, hooks); },
              [&] {
                hooks.tell("malloc_postprocess",
                           {{"device_id", device},
                            {"size", memory.size},
                            {"mem_size", memory.rounded_bytes},
                            {"mem_ptr", number_of(memory.block)},
                            {"pmem_id", memory.block != nullptr ? number_of(owner.get()) : 0}});
              });
  return call(cupy.memory_pointer, owner.get(), own(PyLong_FromSize_t(0)).get()).release();
} catch (python::Exception& exception) {
  exception.restore();
  return nullptr;
}

/// Frees the block, if `owner` still has it, whatever the hooks raise.
void free_block(PyObject* owner) {
  ArrayMemory& memory = memory_of(owner);
  void* const block = std::exchange(memory.block, nullptr);
  if (block == nullptr) return;
  memory.ptr = nullptr;
  CupyStream& stream = *memory.stream;
  const MemoryHooks::Fields fields{{"device_id", stream.device},
                                   {"mem_size", memory.rounded_bytes},
                                   {"mem_ptr", number_of(block)},
                                   {"pmem_id", number_of(owner)}};
  std::optional<MemoryHooks> hooks;
  try_finally([&] { hooks.emplace().tell("free_preprocess", fields); },
              [&] {
                {
                  const python::Unlocked unlocked;
                  free_raw(block);
                }
                stream.figures.used_bytes -= memory.rounded_bytes;
                stream.figures.free_bytes += memory.rounded_bytes;
                --stream.figures.used_blocks;
                --stream.blocks;
              });
  hooks->tell("free_postprocess", fields);
}

PyObject* free_array_memory(PyObject* owner, PyObject* /*no_arguments*/) try {
  free_block(owner);
  return Py_BuildValue("");
} catch (python::Exception& exception) {
  exception.restore();
  return nullptr;
}

void drop_array_memory(PyObject* owner) {
  python::Exception pending;
  if (Object(free_array_memory(owner, nullptr)) == nullptr) {
    python::call_or_stop(PyErr_WriteUnraisable, array_memory_type);
  }
  pending.restore();
  PyObject_Free(owner);
  Py_DecRef(array_memory_type);
}

PyMethodDef malloc_method{"malloc", reinterpret_cast<void*>(pool_malloc), python::takes_keywords,
                          "Allocates `size` bytes from Quarry, on the current stream."};
std::array<PyMethodDef, 2> array_memory_methods{
    {{"free", reinterpret_cast<void*>(free_array_memory), python::takes_no_arguments,
      "Frees the block now."},
     {}}};

}  // namespace

extern "C" {

/// Returns the type of the objects that own blocks, and `pool`'s new `malloc`.
QUARRY_API PyObject* quarry_python_link_cupy(const CupyLinks* links, std::size_t header_bytes,
                                             PyObject* pool) {
  cupy = *links;
  object_header_bytes = header_bytes;
  std::array<PyType_Slot, 3> slots{
      {{python::dealloc_slot, reinterpret_cast<void*>(drop_array_memory)},
       {python::methods_slot, array_memory_methods.data()},
       {}}};
  PyType_Spec spec{"quarry._cupy.Memory", static_cast<int>(header_bytes + sizeof(ArrayMemory)), 0,
                   python::has_no_constructor, slots.data()};
  array_memory_type = PyType_FromSpecWithBases(&spec, cupy.base_memory);
  if (array_memory_type == nullptr) return nullptr;
  return Py_BuildValue("ON", array_memory_type, PyCFunction_NewEx(&malloc_method, pool, nullptr));
}

QUARRY_API quarry_status quarry_python_open_stream(int device, cudaStream_t handle,
                                                   bool is_kept_alive, CupyFigures* figures,
                                                   CupyStream** opened) {
  return status_of_call([&] {
    auto stream = std::make_unique<CupyStream>(device, handle, *figures);
    if (handle != cudaStreamPerThread) {
      stream->stream =
          framework_stream(Framework::cupy, device, handle, StreamLifetime{is_kept_alive});
      stream->is_kept_alive = is_kept_alive && stream->stream->get() != cudaStreamLegacy;
    }
    *opened = stream.release();
  });
}

/// Does nothing, and returns false, while the stream has blocks.
QUARRY_API bool quarry_python_close_stream(CupyStream* stream) {
  if (stream->blocks != 0) return false;
  // A reset has destroyed the stream.
  if (stream->is_kept_alive && StreamAccess::state(*stream->stream)->epoch().alive()) {
    end_framework_stream(Framework::cupy, stream->device, stream->handle);
  }
  delete stream;
  return true;
}

}  // extern "C"
}  // namespace quarry::detail
