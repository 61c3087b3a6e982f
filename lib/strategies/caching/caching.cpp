// The only file that includes CUB's allocator, which CCCL means to remove.

#include <pthread.h>

#include <bit>
#include <mutex>

#include <quarry/error.hpp>

#include "platform/capture.hpp"
#include "platform/stream_state.hpp"
#include "requests/builtin_allocator.hpp"
#include "strategies/builtin.hpp"
#include "strategies/caching/cub_calls.hpp"
#include "strategies/device_frees.hpp"
#include "strategies/sanitized.hpp"
#include "support/arithmetic.hpp"
#include "support/log.hpp"

// This copy of CUB has a namespace of its own, and reaches CUDA through `CubCalls`. Its
// `cudaGetLastError` is disabled, or it would take the caller's pending error for its own.
#define CUB_WRAPPED_NAMESPACE quarry_cub
#define CubDebug(status) (status)  // NOLINT(readability-identifier-naming)
#include <cub/util_debug.cuh>
// NOLINTBEGIN(readability-identifier-naming)
#define cudaMalloc ::quarry::detail::CubCalls::current->allocate
#define cudaFree ::quarry::detail::CubCalls::current->free
#define cudaEventCreateWithFlags ::quarry::detail::CubCalls::current->create_event
#define cudaEventQuery ::quarry::detail::CubCalls::query_event
#define cudaGetLastError() static_cast<void>(0)
// NOLINTEND(readability-identifier-naming)
#include <cub/util_allocator.cuh>

namespace quarry::detail {
namespace {

using Cub = quarry_cub::cub::CachingDeviceAllocator;

/// CUB's allocator, with bins of every power of two and no cap, and its hazards closed:
///
/// - It publishes a block before recording its event, so each call here holds one mutex.
/// - It compares stream handles, which get reused, so it is given stream IDs in their place.
/// - It records on the allocating stream, which may be gone, so it is told the freeing one.
/// - It calls `cudaFree` under its mutex, so its frees are carried out after each call.
class Caching final : public BuiltinAllocator {
 public:
  Caching(Device device, std::size_t max_cached_bytes)
      : BuiltinAllocator(device, Accounting::manual, {.most_kept_bytes = max_cached_bytes}),
        calls_(reserved_counter()),
        cub_(2, std::countr_zero(default_alignment), Cub::INVALID_BIN, max_cached_bytes, true) {
    // CUB would add this entry halfway through an allocation, where a failure leaves it in pieces.
    cub_.cached_bytes.try_emplace(device.ordinal());
  }

  ~Caching() override {
    if (!epoch().alive()) return;
    const ContextGuard guard(epoch());
    const RelaxedCapture relaxed(epoch());
    for (const auto* blocks : {&cub_.live_blocks, &cub_.cached_blocks}) {
      for (const Block& block : *blocks) driver.cuEventDestroy(block.ready_event);
    }
    calls_.give_back_all();
  }

 private:
  using Block = Cub::BlockDescriptor;

  /// Locks the mutex and points CUB at `calls_`. Do this before every call into CUB.
  [[nodiscard]] std::unique_lock<Mutex> enter() noexcept {
    CubCalls::current = &calls_;
    return std::unique_lock(mutex_);
  }

  /// Gives what has been freed back to the device, with the mutex unlocked meanwhile.
  void finish_frees(std::unique_lock<Mutex>& lock) noexcept {
    const CubCalls::Blocks freed = calls_.take_freed();
    device_frees_.run(lock, [&] { calls_.give_back(freed); });
  }

  void* do_allocate(std::size_t bytes, StreamRef stream) override {
    cudaStream_t identity = identify(stream);
    auto lock = enter();
    void* pointer = nullptr;
    const auto succeeds = [&](const auto& allocate) {
      const AtScopeEnd clean_up([&] {
        calls_.roll_back();
        if (calls_.has_freed()) finish_frees(lock);
      });
      const cudaError_t status = allocate();
      if (status == cudaErrorMemoryAllocation) return false;
      check_cuda(status, "allocating from CUB's cache");
      calls_.commit();
      return true;
    };
    const auto from_bin = [&] {
      return guarded(
          [&] { return cub_.DeviceAllocate(device().ordinal(), &pointer, bytes, identity); });
    };
    // The request may fit where its power of two does not. Such a block is never cached.
    const auto exactly = [&] {
      return calls_.allocate(&pointer, round_up(bytes, default_alignment));
    };
    if (succeeds(from_bin)) return pointer;
    // CUB has emptied its cache, but that memory was not yet back on the device for its own retry.
    return succeeds(from_bin) || succeeds(exactly) ? pointer : nullptr;
  }

  void do_deallocate(void* pointer, std::size_t /*bytes*/, StreamRef stream) noexcept override {
    auto lock = enter();
    cache_or_free(pointer, stream);
    if (calls_.has_freed()) finish_frees(lock);
  }

  void do_trim() override {
    auto lock = enter();
    while (!cub_.cached_blocks.empty()) discard(Block(*std::prev(cub_.cached_blocks.end())));
    finish_frees(lock);
  }

  void cache_or_free(void* pointer, StreamRef stream) noexcept {
    const auto live = cub_.live_blocks.find(Block(pointer, device().ordinal()));
    if (live == cub_.live_blocks.end()) {
      calls_.free(pointer);
      return;
    }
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

  [[nodiscard]] cudaStream_t identify(StreamRef stream) const {
    // Complemented, because CUB's idea of "no stream yet" is 0.
    return reinterpret_cast<cudaStream_t>(~bare_stream_key(epoch(), stream));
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

  /// Takes a block away from CUB, wherever it is, and frees it.
  void discard(const Block& block) noexcept {
    cub_.live_blocks.erase(block);
    if (const auto cached = find_cached(block); cached != cub_.cached_blocks.end()) {
      cub_.cached_bytes[block.device].free -= block.bytes;
      cub_.cached_blocks.erase(cached);
    }
    calls_.free(block.d_ptr);
    driver.cuEventDestroy(block.ready_event);
  }

  /// CUB locks its mutex by hand, and leaves it locked when one of its containers throws. No other
  /// thread can hold it, so after a try to lock it, this one does in either case.
  template <class Step>
  cudaError_t guarded(const Step& step) {
    Rollback unlock([&] {
      static_cast<void>(pthread_mutex_trylock(cub_.mutex.native_handle()));
      cub_.mutex.unlock();
    });
    const cudaError_t status = step();
    unlock.commit();
    return status;
  }

  Mutex mutex_;
  DeviceFrees device_frees_;
  CubCalls calls_;
  Cub cub_;
};

std::shared_ptr<Allocator> make_caching(Device device, const Spec& spec) {
  require_feature(!device.is_host(), device, spec, "a GPU's memory");
  if (wants_sanitizing(device, spec)) return make_sanitized(device, 0);
  return make_builtin<Caching>(device, spec.size("max_cached").value_or(Cub::INVALID_SIZE));
}

}  // namespace

Strategy caching_strategy() {
  return {.name = "caching",
          .summary = "CUB's caching allocator, with a bin for each power of two",
          .options = {{"max_cached", "the most idle memory to keep, as a SIZE (default: all)"},
                      sanitize_option()},
          .make = make_caching};
}

}  // namespace quarry::detail
