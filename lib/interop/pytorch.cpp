#include <map>
#include <unordered_map>
#include <unordered_set>

#include <quarry/context.hpp>
#include <quarry/detail/frameworks.hpp>
#include <quarry/error.hpp>
#include <quarry/interop/pytorch.hpp>
#include <quarry/raw.hpp>

#include "buffers/raw.hpp"
#include "core/registry.hpp"
#include "interop/libtorch.hpp"
#include "support/log.hpp"

namespace quarry {

struct detail::TorchState {
  /// PyTorch's own streams. They last as long as the process, and so can be borrowed for good,
  /// which spares each free an event and lets a graph reuse its temporaries.
  std::unordered_map<cudaStream_t, Stream> own_streams;

  /// The live blocks that have been through `record_stream`. A free on their own stream would hold
  /// it back behind the others, and undo the overlap that the program has several streams for.
  std::unordered_set<const void*> recorded_blocks;

  /// So they are freed on one of these, which have no other work. There is one for each device.
  std::map<int, Stream> idle_streams;
};

namespace {

using detail::get_or_make;
using detail::LockedRegistry;

/// The `Stream` over `handle` if PyTorch owns it, or else null.
const Stream* find_own_stream(int device, cudaStream_t handle) {
  if (handle == nullptr) return nullptr;
  if (const LockedRegistry registry; get_or_make(registry->torch).own_streams.contains(handle)) {
    return &registry->torch->own_streams.at(handle);
  }
  if (!detail::libtorch::owns_current_stream(device, handle)) return nullptr;
  const Stream stream = Stream::borrow(device, handle);
  return &LockedRegistry()->torch->own_streams.try_emplace(handle, stream).first->second;
}

/// Forgets a block that has been through `record_stream`, and returns the stream to free it on.
/// Null for any other block.
const Stream* take_recorded_block(const void* pointer, int device) {
  {
    const LockedRegistry registry;
    if (!registry->torch || registry->torch->recorded_blocks.erase(pointer) == 0) return nullptr;
    const auto& streams = registry->torch->idle_streams;
    if (streams.contains(device)) return &streams.at(device);
  }
  const Stream stream = Stream::create(device);
  return &LockedRegistry()->torch->idle_streams.try_emplace(device, stream).first->second;
}

/// Returns false for memory that is not Quarry's, such as a tensor's from DLPack or `from_blob`.
bool declare_use(void* pointer, cudaStream_t stream) {
  const std::optional<RawBlock> block = find_raw(pointer);
  if (!block) return false;
  const int device = block->allocator->device().ordinal();
  const Stream* own = find_own_stream(device, stream);
  block->allocator->use_on(pointer, own != nullptr ? *own : Stream::borrow(device, stream));
  return true;
}

}  // namespace

extern "C" {

QUARRY_API void* quarry_torch_allocate(std::size_t bytes, int device, cudaStream_t stream) {
  if (bytes == 0) return nullptr;
  try {
    auto binding = detail::framework_binding(device);
    const Stream* own = find_own_stream(device, stream);
    return detail::allocate_raw(std::move(binding), bytes, default_alignment,
                                own != nullptr ? StreamRef(*own) : StreamRef(stream));
  } catch (const OutOfMemory& error) {
    // Libraries that search for the largest batch know the error by its first words.
    detail::libtorch::try_throw_out_of_memory(std::string("CUDA out of memory. Quarry is ") +
                                              error.what());
    throw;
  }
}

QUARRY_API void quarry_torch_free(void* pointer, std::size_t /*bytes*/, int device,
                                  cudaStream_t stream) noexcept {
  const Stream* free_on = nullptr;
  detail::attempt("free a block on an idle stream", [&] {
    const Stream* idle = take_recorded_block(pointer, device);
    if (idle != nullptr && declare_use(pointer, stream)) free_on = idle;
  });
  free_on != nullptr ? free_raw(pointer, *free_on) : free_raw(pointer);
}

QUARRY_API void quarry_torch_record_stream(void* pointer, cudaStream_t stream) {
  if (!declare_use(pointer, stream)) return;
  get_or_make(LockedRegistry()->torch).recorded_blocks.insert(pointer);
}

QUARRY_API void quarry_torch_empty_cache() {
  for (const auto& allocator : detail::framework_allocators()) allocator->trim();
}

QUARRY_API void quarry_torch_set_memory_fraction(double fraction, int device) {
  if (!(fraction >= 0 && fraction <= 1)) {
    throw InvalidArgument("the fraction " + std::to_string(fraction) + " is not between 0 and 1");
  }
  const auto total = static_cast<double>(Device(device).memory().total_bytes);
  Context::for_device(device).allocator()->set_limit(static_cast<std::size_t>(fraction * total));
}

}  // extern "C"
}  // namespace quarry
