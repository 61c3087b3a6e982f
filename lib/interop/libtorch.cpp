#include "interop/libtorch.hpp"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <typeinfo>

namespace quarry::detail::libtorch {
namespace {

/// A symbol of PyTorch's CUDA library, or of one that it depends on; null if there is none.
template <class T>
T* find(const char* name) noexcept {
  static void* const library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  return library != nullptr ? reinterpret_cast<T*>(dlsym(library, name)) : nullptr;
}

/// As `c10::SourceLocation`.
struct SourceLocation {
  const char* function;
  const char* file;
  std::uint32_t line;
};

/// Several times the size of a `c10::Error`.
constexpr std::size_t room_for_an_error = 1024;

}  // namespace

bool owns_current_stream(int device, cudaStream_t stream) noexcept {
  // These are in PyTorch's stable C interface, and return zero for success.
  static const auto get_handle = find<int(int, void**)>("aoti_torch_get_current_cuda_stream");
  static const auto get_stream = find<int(int, void**)>("aoti_torch_get_current_stream");
  static const auto get_id = find<int(void*, std::int64_t*)>("aoti_torch_stream_id");
  static const auto delete_stream = find<int(void*)>("aoti_torch_delete_stream");
  if (!get_handle || !get_stream || !get_id || !delete_stream) return false;

  void* handle = nullptr;
  void* current = nullptr;
  if (get_handle(device, &handle) != 0 || handle != stream) return false;
  if (get_stream(device, &current) != 0) return false;
  const std::unique_ptr<void, int (*)(void*)> owner(current, delete_stream);

  // An external stream's ID is its handle. One of PyTorch's own has a place in a table for an ID.
  std::int64_t id = 0;
  return get_id(current, &id) == 0 && id != reinterpret_cast<std::intptr_t>(stream);
}

void try_throw_out_of_memory(std::string message) {
  // The class adds nothing to `c10::Error`, so it is one of those thrown under another type's name.
  static const auto type = find<std::type_info>("_ZTIN3c1016OutOfMemoryErrorE");
  static const auto construct = find<void(void*, SourceLocation, std::string)>(
      "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
  if (!type || !construct) return;

  std::unique_ptr<void, void (*)(void*)> error(abi::__cxa_allocate_exception(room_for_an_error),
                                               abi::__cxa_free_exception);
  construct(error.get(), {"allocate", "quarry", 0}, std::move(message));
  abi::__cxa_throw(error.release(), type,
                   [](void* thrown) { std::destroy_at(static_cast<std::exception*>(thrown)); });
}

}  // namespace quarry::detail::libtorch
