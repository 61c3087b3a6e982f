#include <map>
#include <optional>
#include <utility>

#include <quarry/context.hpp>
#include <quarry/detail/frameworks.hpp>
#include <quarry/error.hpp>
#include <quarry/interop/pytorch.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "interop/libtorch.hpp"
#include "platform/other_contexts.hpp"
#include "process/registry.hpp"

namespace quarry {

struct detail::TorchState {
  /// PyTorch's own streams, by device and handle. They last as long as the process.
  std::map<std::pair<int, cudaStream_t>, Stream> own_streams;
};

namespace {

using detail::LockedRegistry;
using detail::StreamLifetime;

std::optional<Stream> find_own_stream(int device, cudaStream_t handle) {
  if (const LockedRegistry registry; registry->torch != nullptr) {
    const auto known = registry->torch->own_streams.find({device, handle});
    if (known != registry->torch->own_streams.end()) return known->second;
  }
  if (handle != nullptr && !detail::libtorch::owns_current_stream(device, handle)) {
    return std::nullopt;
  }
  Stream stream = framework_stream(detail::Framework::pytorch, device, handle,
                                   StreamLifetime::outlives_its_blocks);
  detail::get_or_make(LockedRegistry()->torch).own_streams.try_emplace({device, handle}, stream);
  return stream;
}

}  // namespace

extern "C" {

QUARRY_API void* quarry_torch_allocate(std::size_t bytes, int device, cudaStream_t stream) {
  if (bytes == 0) return nullptr;
  try {
    const std::optional<Stream> own = find_own_stream(device, stream);
    return detail::allocate_raw(detail::framework_binding(device), bytes, default_alignment,
                                own ? *own
                                    : framework_stream(detail::Framework::pytorch, device, stream,
                                                       StreamLifetime::unknown));
  } catch (const OutOfMemory& error) {
    // Libraries that search for the largest batch know the error by its first words.
    detail::libtorch::try_throw_out_of_memory(std::string("CUDA out of memory. Quarry is ") +
                                              error.what());
    throw;
  }
}

QUARRY_API void quarry_torch_free(void* pointer, std::size_t /*bytes*/, int /*device*/,
                                  cudaStream_t /*stream*/) noexcept {
  free_raw(pointer);
}

QUARRY_API void quarry_torch_record_stream(void* pointer, cudaStream_t stream) {
  const std::optional<RawBlock> block = find_raw(pointer);
  if (!block) return;  // Such as a tensor's from DLPack or `from_blob`.
  const int device = detail::device_of_stream(block->allocator->device(), stream).ordinal();
  const std::optional<Stream> own = find_own_stream(device, stream);
  block->allocator->use_on(pointer, own ? *own : Stream::borrow(device, stream));
}

QUARRY_API void quarry_torch_empty_cache() { detail::empty_framework_caches(); }

QUARRY_API void quarry_torch_set_memory_fraction(double fraction, int device) {
  if (!(fraction >= 0 && fraction <= 1)) {
    throw InvalidArgument("the fraction " + std::to_string(fraction) + " is not between 0 and 1");
  }
  const auto total = static_cast<double>(Device(device).memory().total_bytes);
  Context::for_device(device).allocator()->set_limit(static_cast<std::size_t>(fraction * total));
}

}  // extern "C"
}  // namespace quarry
