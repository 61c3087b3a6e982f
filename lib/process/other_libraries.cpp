// A pool's block may span several chunks, but CUDA reports each chunk as an allocation of its own.
// So a library that works on "the allocation around this pointer" covers only part of the block.
// The Python package sets the same variables, in _variables.py.

#include "process/other_libraries.hpp"

#include <link.h>

#include <cstdlib>
#include <string_view>

namespace quarry::detail {
namespace {

bool has_pytorch() noexcept {
  const auto is_pytorch = [](dl_phdr_info* library, std::size_t /*size*/, void* /*data*/) -> int {
    return std::string_view(library->dlpi_name).ends_with("/libc10_cuda.so") ? 1 : 0;
  };
  return dl_iterate_phdr(is_pytorch, nullptr) != 0;
}

void set_unless_set(const char* name, const char* value) noexcept {
  setenv(name, value, /*overwrite*/ 0);  // NOLINT(concurrency-mt-unsafe)
}

}  // namespace

void configure_other_libraries() noexcept {
  // UCX would register the first chunk with the network card, in place of the buffer.
  set_unless_set("UCX_CUDA_COPY_REG_WHOLE_ALLOC", "off");
  // In a capture NCCL registers a buffer only if it lies in one chunk that can be exported. Ranks
  // that decide differently wait for each other for good.
  set_unless_set("NCCL_GRAPH_REGISTER", "0");
  // UCX's transport cuda_ipc maps the first chunk of an exportable block, and then fails. Only
  // tensors have several such chunks. The other transports within a machine use the device
  // "memory", so this leaves out cuda_ipc alone, whatever the user has in UCX_TLS.
  if (has_pytorch()) set_unless_set("UCX_SHM_DEVICES", "memory");
}

}  // namespace quarry::detail
