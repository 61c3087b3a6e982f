// The only file that includes CUB's allocator, which CCCL means to remove.

#include <cuda_runtime_api.h>

#include <cstddef>

// CUB gets a namespace of its own, so that it cannot clash with the user's copy and so that its
// unqualified calls find the three functions below in place of the runtime's.
#define CUB_WRAPPED_NAMESPACE quarry_cub
// CUB's own version of this takes the caller's pending error, and fails on it.
#define CubDebug(status) (status)

namespace quarry_cub {
namespace {
cudaError_t cudaMalloc(void** pointer, std::size_t bytes);  // NOLINT(*-identifier-naming)
cudaError_t cudaFree(void* pointer);                        // NOLINT(*-identifier-naming)
cudaError_t cudaGetLastError() { return cudaSuccess; }      // NOLINT(*-identifier-naming)
}  // namespace
}  // namespace quarry_cub

#include <cub/util_allocator.cuh>

#include <bit>
#include <mutex>
#include <unordered_map>

#include <quarry/error.hpp>

#include "allocators/builtin.hpp"
#include "allocators/supervisor/supervisor.hpp"
#include "backend/capture.hpp"
#include "backend/log.hpp"

namespace quarry::detail {
namespace {

using Cub = quarry_cub::cub::CachingDeviceAllocator;

/// The device memory under one cache. It keeps CUB within the limit, and can find the blocks that
/// CUB drops when a call fails half way.
class Backing {
 public:
  explicit Backing(Budget& budget) noexcept : budget_(budget) {}

  /// The backing of the cache that this thread is calling.
  static inline thread_local Backing* current = nullptr;

  cudaError_t allocate(void** pointer, std::size_t bytes) {
    cudaError_t status = cudaErrorMemoryAllocation;
    budget_.obtain(bytes, [&] {
      status = ::cudaMalloc(pointer, bytes);
      if (status != cudaSuccess) {
        ::cudaGetLastError();
        return false;
      }
      Rollback rollback([&] { ::cudaFree(*pointer); });
      sizes_.emplace(*pointer, bytes);
      rollback.commit();
      newest_ = *pointer;
      return true;
    });
    return status;
  }

  void free(void* pointer) noexcept {
    const auto block = sizes_.extract(pointer);
    if (block.empty()) return;
    check_quietly(::cudaFree(pointer), "free device memory");
    budget_.unreserve(block.mapped());
  }

  void free_all() noexcept {
    while (!sizes_.empty()) free(sizes_.begin()->first);
  }

  /// The block allocated since the last call, or null.
  void* take_newest() noexcept { return std::exchange(newest_, nullptr); }

 private:
  Budget& budget_;
  std::unordered_map<void*, std::size_t> sizes_;
  void* newest_ = nullptr;
};

/// CUB's allocator, with bins of every power of two and no cap, and its hazards closed:
///
/// - It publishes a block before recording its event, so each call here holds one mutex.
/// - It compares stream handles, which get reused, so it is given stream IDs in their place.
/// - It records on the allocating stream, which may be gone, so it is told the freeing one.
class Caching final : public Allocator {
 public:
  Caching(Device device, std::size_t max_cached_bytes)
      : Allocator(device, Accounting::manual),
        epoch_(Supervisor::of(*this).epoch()),
        backing_(Supervisor::of(*this).budget()),
        cub_(2, std::countr_zero(default_alignment), Cub::INVALID_BIN, max_cached_bytes, true) {}

  ~Caching() override {
    if (!epoch_.alive()) return;
    const Call call(*this);
    for (const auto* blocks : {&cub_.live_blocks, &cub_.cached_blocks}) {
      for (const Block& block : *blocks) driver.cuEventDestroy(block.ready_event);
    }
    backing_.free_all();
  }

  Caching(const Caching&) = delete;
  Caching& operator=(const Caching&) = delete;

 private:
  using Block = Cub::BlockDescriptor;

  /// Surrounds each call into CUB.
  struct Call {
    explicit Call(Caching& self) : lock(self.mutex_), guard(self.epoch_), relaxed(self.epoch_) {
      Backing::current = &self.backing_;
    }

    std::scoped_lock<std::mutex> lock;
    ContextGuard guard;
    RelaxedCapture relaxed;
  };

  void* do_allocate(std::size_t bytes, StreamRef stream) override {
    cudaStream_t identity = identify(stream);
    const Call call(*this);
    void* pointer = nullptr;
    Rollback rollback([&] { backing_.free(backing_.take_newest()); });
    const cudaError_t status =
        guarded([&] { return cub_.DeviceAllocate(device().ordinal(), &pointer, bytes, identity); });
    if (status == cudaErrorMemoryAllocation) {
      // The request may fit where its power of two does not. Such a block is never cached.
      backing_.free(backing_.take_newest());
      if (backing_.allocate(&pointer, round_up(bytes, granule)) != cudaSuccess) return nullptr;
    } else {
      check_cuda(status, "allocating from CUB's cache");
    }
    rollback.commit();
    backing_.take_newest();
    return pointer;
  }

  void do_deallocate(void* pointer, std::size_t /*bytes*/, StreamRef stream) noexcept override {
    const Call call(*this);
    const auto live = cub_.live_blocks.find(Block(pointer, device().ordinal()));
    if (live == cub_.live_blocks.end()) return backing_.free(pointer);
    const Block block = *live;
    set_stream(*live, stream);

    const bool is_cached = attempt("cache a block", [&] {
      cudaStream_t identity = identify(stream);
      check_cuda(guarded([&] { return cub_.DeviceFree(block.device, pointer); }), "CUB's free");
      if (const auto cached = find_cached(block); cached != cub_.cached_blocks.end()) {
        set_stream(*cached, identity);
      }
    });
    if (!is_cached) discard(block);
  }

  void do_trim() override {
    const Call call(*this);
    while (!cub_.cached_blocks.empty()) discard(Block(*std::prev(cub_.cached_blocks.end())));
  }

  [[nodiscard]] cudaStream_t identify(StreamRef stream) const {
    // Complemented, because CUB's idea of "no stream yet" is 0.
    return reinterpret_cast<cudaStream_t>(~bare_stream_key(epoch_, stream));
  }

  /// The stream is no part of the order of CUB's sets, so it can be changed in place.
  static void set_stream(const Block& block, cudaStream_t stream) noexcept {
    const_cast<Block&>(block).associated_stream = stream;  // NOLINT(*-const-cast)
  }

  /// Finds a block that was the last of its size to be cached.
  Cub::CachedBlocks::iterator find_cached(const Block& block) noexcept {
    auto after = cub_.cached_blocks.upper_bound(block);
    if (after == cub_.cached_blocks.begin() || std::prev(after)->d_ptr != block.d_ptr) {
      return cub_.cached_blocks.end();
    }
    return --after;
  }

  /// Takes a block away from CUB, wherever it is, and gives it back to the device.
  void discard(const Block& block) noexcept {
    cub_.live_blocks.erase(block);
    if (const auto cached = find_cached(block); cached != cub_.cached_blocks.end()) {
      cub_.cached_bytes[block.device].free -= block.bytes;
      cub_.cached_blocks.erase(cached);
    }
    backing_.free(block.d_ptr);
    driver.cuEventDestroy(block.ready_event);
  }

  /// CUB locks its mutex by hand, and leaves it locked when one of its containers throws.
  template <class Step>
  cudaError_t guarded(const Step& step) {
    Rollback unlock([&] {
      std::ignore = cub_.mutex.try_lock();
      cub_.mutex.unlock();
    });
    const cudaError_t status = step();
    unlock.commit();
    return status;
  }

  const Epoch epoch_;
  std::mutex mutex_;
  Backing backing_;
  Cub cub_;
};

std::shared_ptr<Allocator> make_caching(Device device, const Spec& spec) {
  require_feature(!device.is_host(), device, spec, "a GPU's memory");
  return std::make_shared<Caching>(device, spec.size("max_cached").value_or(Cub::INVALID_SIZE));
}

}  // namespace

Strategy caching_strategy() {
  return {.name = "caching",
          .summary = "CUB's caching allocator, with a bin for each power of two",
          .options = {{"max_cached", "the most idle memory to keep, as a SIZE (default: all)"}},
          .make = make_caching};
}

}  // namespace quarry::detail

namespace quarry_cub {
namespace {

cudaError_t cudaMalloc(void** pointer, std::size_t bytes) {
  return quarry::detail::Backing::current->allocate(pointer, bytes);
}

cudaError_t cudaFree(void* pointer) {
  quarry::detail::Backing::current->free(pointer);
  return cudaSuccess;
}

}  // namespace
}  // namespace quarry_cub
