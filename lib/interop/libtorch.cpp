#include "interop/libtorch.hpp"

#include <cxxabi.h>
#include <dlfcn.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <typeinfo>

#include "support/lazy.hpp"

namespace quarry::detail::libtorch {
namespace {

/// As `c10::SourceLocation`.
struct SourceLocation {
  const char* function;
  const char* file;
  std::uint32_t line;
};

/// Symbols of PyTorch's CUDA library, or of one that it depends on. Those that it lacks are null.
struct Symbols {
  static const Symbols& get() noexcept {
    static constinit Lazy<Symbols> symbols;
    return symbols.get();
  }

  template <class T>
  T* find(const char* name) const noexcept {
    return library != nullptr ? reinterpret_cast<T*>(dlsym(library, name)) : nullptr;
  }

  // These are in PyTorch's stable C interface, and return zero for success.
  using GetStream = int(int device, void** stream);
  using GetId = int(void* stream, std::int64_t* id);
  using DeleteStream = int(void* stream);

  using ConstructError = void(void* error, SourceLocation, std::string message);

  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  GetStream* get_handle = find<GetStream>("aoti_torch_get_current_cuda_stream");
  GetStream* get_stream = find<GetStream>("aoti_torch_get_current_stream");
  GetId* get_id = find<GetId>("aoti_torch_stream_id");
  DeleteStream* delete_stream = find<DeleteStream>("aoti_torch_delete_stream");
  std::type_info* out_of_memory = find<std::type_info>("_ZTIN3c1016OutOfMemoryErrorE");
  ConstructError* construct_error = find<ConstructError>(
      "_ZN3c105ErrorC1ENS_14SourceLocationENSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE");
};

/// Several times the size of a `c10::Error`.
constexpr std::size_t room_for_an_error = 1024;

}  // namespace

bool owns_current_stream(int device, cudaStream_t stream) noexcept {
  const Symbols& torch = Symbols::get();
  if (!torch.get_handle || !torch.get_stream || !torch.get_id || !torch.delete_stream) return false;

  void* handle = nullptr;
  void* current = nullptr;
  if (torch.get_handle(device, &handle) != 0 || handle != stream) return false;
  if (torch.get_stream(device, &current) != 0) return false;
  const std::unique_ptr<void, int (*)(void*)> owner(current, torch.delete_stream);

  // An external stream's ID is its handle. One of PyTorch's own has a place in a table for an ID.
  std::int64_t id = 0;
  return torch.get_id(current, &id) == 0 && id != reinterpret_cast<std::intptr_t>(stream);
}

void try_throw_out_of_memory(std::string message) {
  // The class adds nothing to `c10::Error`, so it is one of those thrown under another type's name.
  const Symbols& torch = Symbols::get();
  if (!torch.out_of_memory || !torch.construct_error) return;

  std::unique_ptr<void, void (*)(void*)> error(abi::__cxa_allocate_exception(room_for_an_error),
                                               abi::__cxa_free_exception);
  torch.construct_error(error.get(), {"allocate", "quarry", 0}, std::move(message));
  abi::__cxa_throw(error.release(), torch.out_of_memory,
                   [](void* thrown) { std::destroy_at(static_cast<std::exception*>(thrown)); });
}

}  // namespace quarry::detail::libtorch
