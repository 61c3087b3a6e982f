// What the Python package needs beyond quarry.h. None of it is public.

#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>

#include <quarry/detail/frameworks.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "interop/c_status.hpp"
#include "platform/stream_state.hpp"
#include "requests/allocator_access.hpp"
#include "requests/request_path.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// One of CuPy's stream objects, and how many blocks are live on it.
struct CupyStream {
  /// The stream to allocate on, while `device` is current.
  [[nodiscard]] Stream on(int device) {
    if (stream && stream->device() == device) return *stream;
    // A default stream is that of whichever device, and thread, asks.
    return framework_stream(Framework::cupy, device, handle, StreamLifetime::unknown);
  }

  cudaStream_t handle;
  std::optional<Stream> stream{};  ///< Empty for the per-thread one.
  bool is_kept_alive = false;      ///< If so, Python destroys it right after it is closed.
  std::atomic<std::size_t> blocks{0};
};

/// Lets other Python threads run until the end of the scope. CuPy calls its hook with the
/// interpreter locked, and a request may wait for a host function that needs that lock.
class UnlockedInterpreter {
 public:
  UnlockedInterpreter() noexcept = default;
  ~UnlockedInterpreter() { restore(thread_); }

  UnlockedInterpreter(const UnlockedInterpreter&) = delete;
  UnlockedInterpreter& operator=(const UnlockedInterpreter&) = delete;

 private:
  static void* save() noexcept {
    static const auto function =
        reinterpret_cast<void* (*)()>(dlsym(RTLD_DEFAULT, "PyEval_SaveThread"));
    return function();
  }

  // At exit, Python ends a thread that asks for the lock by unwinding its stack, which CuPy's
  // frames do not survive. So the thread stops here for good, as Python 3.14 and later make it do.
  static void restore(void* thread) noexcept try {
    static const auto function =
        reinterpret_cast<void (*)(void*)>(dlsym(RTLD_DEFAULT, "PyEval_RestoreThread"));
    function(thread);
  } catch (...) {
    while (true) pause();
  }

  void* thread_ = save();
};

thread_local quarry_status cupy_status = QUARRY_SUCCESS;

}  // namespace

extern "C" {

QUARRY_API quarry_status quarry_python_open_stream(int device, cudaStream_t handle,
                                                   bool is_kept_alive, void** opened) {
  return status_of_call([&] {
    auto stream = std::make_unique<CupyStream>(handle);
    if (handle != cudaStreamPerThread) {
      stream->stream =
          framework_stream(Framework::cupy, device, handle, StreamLifetime{is_kept_alive});
      stream->is_kept_alive = is_kept_alive && stream->stream->get() != cudaStreamLegacy;
    }
    *opened = stream.release();
  });
}

/// Does nothing, and returns false, while the stream has blocks.
QUARRY_API bool quarry_python_close_stream(void* opened) {
  auto* stream = static_cast<CupyStream*>(opened);
  if (stream->blocks != 0) return false;
  // A reset has destroyed the stream.
  if (stream->is_kept_alive && StreamAccess::state(*stream->stream)->epoch().alive()) {
    end_framework_stream(Framework::cupy, stream->stream->device(), stream->handle);
  }
  delete stream;
  return true;
}

/// Null on failure, whose status `quarry_python_cupy_status` then has.
QUARRY_API void* quarry_python_cupy_malloc(void* opened, std::size_t bytes, int device) {
  auto& stream = *static_cast<CupyStream*>(opened);
  const UnlockedInterpreter unlocked;
  void* pointer = nullptr;
  const quarry_status status = status_of_call([&] {
    pointer = allocate_raw(framework_binding(device), bytes, default_alignment, stream.on(device));
    ++stream.blocks;
  });
  if (status != QUARRY_SUCCESS) cupy_status = status;
  return pointer;
}

QUARRY_API quarry_status quarry_python_cupy_status() { return cupy_status; }

QUARRY_API void quarry_python_cupy_free(void* opened, void* pointer, int /*device*/) {
  const UnlockedInterpreter unlocked;
  free_raw(pointer);
  --static_cast<CupyStream*>(opened)->blocks;
}

QUARRY_API quarry_status quarry_python_allocate_for_every_stream(int device, std::size_t bytes,
                                                                 void** pointer) {
  return status_of_call([&] {
    *pointer = allocate_raw(framework_binding(device), bytes, default_alignment, std::nullopt);
  });
}

QUARRY_API void quarry_python_free_later(void* pointer) { free_raw_without_waiting(pointer); }

/// Waits for the device, if enough has been freed that way.
QUARRY_API void quarry_python_finish_frees(int device) {
  attempt("finish frees", [&] {
    for (const auto& allocator : framework_allocators()) {
      if (allocator->device() == device) requests_of(*allocator).flush_full_batch();
    }
  });
}

}  // extern "C"
}  // namespace quarry::detail
