#include <atomic>
#include <map>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include <quarry/context.hpp>
#include <quarry/error.hpp>
#include <quarry/interop/pytorch.hpp>
#include <quarry/raw.hpp>

#include "interop/libtorch.hpp"
#include "interop/roster.hpp"
#include "support/immortal.hpp"
#include "support/log.hpp"

namespace quarry {
namespace {

using detail::immortal;

/// PyTorch's own streams. They last as long as the process, and so can be borrowed for good, which
/// spares each free an event and lets a graph reuse its temporaries.
class LastingStreams {
 public:
  /// The `Stream` over `handle`, if it is known to last. The result stays where it is.
  const Stream* find(int device, cudaStream_t handle) {
    const std::scoped_lock lock(mutex_);
    const auto known = streams_.find(handle);
    if (known != streams_.end()) return &known->second;
    if (handle == nullptr || !detail::libtorch::owns_current_stream(device, handle)) return nullptr;
    return &streams_.emplace(handle, Stream::borrow(device, handle)).first->second;
  }

  /// A `Stream` for a block's lifetime, which any stream that it is used on must outlast.
  Stream borrow(int device, cudaStream_t handle) {
    const Stream* lasting = find(device, handle);
    return lasting != nullptr ? *lasting : Stream::borrow(device, handle);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<cudaStream_t, Stream> streams_;
};

/// The live blocks that have been through `record_stream`.
///
/// A free on their own stream would hold it back behind the others, and so undo the overlap that
/// the program has several streams for. They are freed on one that has nothing else to do.
class SharedBlocks {
 public:
  void add(const void* pointer) {
    const std::scoped_lock lock(mutex_);
    blocks_.insert(pointer);
    any_ = true;
  }

  /// Forgets the block, and returns the stream to free it on; null if it was not shared.
  const Stream* take(const void* pointer, int device) {
    if (!any_) return nullptr;
    const std::scoped_lock lock(mutex_);
    if (blocks_.erase(pointer) == 0) return nullptr;
    any_ = !blocks_.empty();
    auto known = idle_streams_.find(device);
    if (known == idle_streams_.end()) {
      known = idle_streams_.emplace(device, Stream::create(device)).first;
    }
    return &known->second;
  }

 private:
  std::atomic<bool> any_{false};
  std::mutex mutex_;
  std::unordered_set<const void*> blocks_;
  std::map<int, Stream> idle_streams_;
};

/// Returns false for memory that is not Quarry's, such as a tensor's from DLPack or `from_blob`.
bool declare_use(void* pointer, cudaStream_t stream) {
  const std::optional<RawBlock> block = find_raw(pointer);
  if (!block) return false;
  const int device = block->allocator->device().ordinal();
  block->allocator->use_on(pointer, immortal<LastingStreams>().borrow(device, stream));
  return true;
}

}  // namespace

extern "C" {

QUARRY_API void* quarry_torch_allocate(std::size_t bytes, int device, cudaStream_t stream) {
  if (bytes == 0) return nullptr;
  try {
    const Context context = immortal<detail::Roster>().enter(device);
    if (const Stream* lasting = immortal<LastingStreams>().find(device, stream)) {
      return allocate_raw(context, bytes, *lasting);
    }
    return allocate_raw(context, bytes, stream);
  } catch (const OutOfMemory& error) {
    // Libraries that search for the largest batch know the error by its first words.
    detail::libtorch::try_throw_out_of_memory(std::string("CUDA out of memory. Quarry is ") +
                                              error.what());
    throw;
  }
}

QUARRY_API void quarry_torch_free(void* pointer, std::size_t /*bytes*/, int device,
                                  cudaStream_t stream) noexcept {
  const Stream* aside = nullptr;
  detail::attempt("free a shared block aside", [&] {
    const Stream* idle = immortal<SharedBlocks>().take(pointer, device);
    if (idle != nullptr && declare_use(pointer, stream)) aside = idle;
  });
  aside != nullptr ? free_raw(pointer, *aside) : free_raw(pointer);
}

QUARRY_API void quarry_torch_record_stream(void* pointer, cudaStream_t stream) {
  if (declare_use(pointer, stream)) immortal<SharedBlocks>().add(pointer);
}

QUARRY_API void quarry_torch_empty_cache() {
  for (const auto& allocator : immortal<detail::Roster>().allocators()) allocator->trim();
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
