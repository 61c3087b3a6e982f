#pragma once

#include <atomic>
#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include <quarry/allocator.hpp>
#include <quarry/spec.hpp>

#include "core/budget.hpp"
#include "core/checker.hpp"
#include "core/graph_holds.hpp"
#include "core/ledger.hpp"
#include "core/meter.hpp"
#include "core/tracer.hpp"
#include "platform/stream_state.hpp"
#include "strategies/pool/range.hpp"

namespace quarry::detail {

/// Everything that an `Allocator` does around its strategy.
///
/// A plain request, on a running stream and with nothing to remember about its block, goes straight
/// to the strategy. All the others take one slow path.
class Supervisor {
 public:
  /// What a built-in strategy says about its memory, before its first request.
  struct Traits {
    /// It sets the device and the capture mode itself where it needs them, and its memory outlasts
    /// a reset. Its requests on the legacy stream then need no driver call at all.
    bool self_sufficient = false;
    /// The host may write a block as soon as it has it.
    bool host_visible = false;
    /// Its cache outlasts a reset, and it can still trim afterwards.
    bool outlasts_reset = false;
    /// Frees a block that a reset has left allocated.
    void (*free_after_reset)(Device, void*) noexcept = nullptr;
  };

  Supervisor(Allocator& strategy, Device device, bool counts_blocks);
  ~Supervisor();

  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  static Supervisor& of(Allocator& allocator) noexcept { return *allocator.supervisor_; }

  /// Applies the common options, before the first request.
  void configure(const Spec& spec);

  void* allocate(std::size_t bytes, StreamRef stream, std::size_t alignment) {
    if (bytes - 1 < largest_request && alignment <= default_alignment &&
        is_power_of_two(alignment) && current_label == nullptr && is_plain(stream)) [[likely]] {
      if (void* pointer = take(bytes, stream)) [[likely]] {
        meter_.add(bytes);
        return pointer;
      }
    }
    return allocate_slowly(bytes, stream, alignment);
  }

  void deallocate(void* pointer, std::size_t bytes, StreamRef stream) noexcept {
    if (pointer != nullptr && bytes != 0 && !ledger_.may_have(pointer) && is_plain(stream))
        [[likely]] {
      meter_.remove(bytes);
      return give({pointer, bytes}, stream);
    }
    deallocate_slowly(pointer, bytes, stream);
  }

  void use_on(void* pointer, const Stream& stream);
  void trim();
  [[nodiscard]] bool can_trim() const noexcept;
  void enable_peer_access(Device peer);
  [[nodiscard]] Stats stats() const;
  void set_out_of_memory_handler(Allocator::OutOfMemoryHandler handler);
  void set_misuse_handler(Allocator::MisuseHandler handler);

  /// Reports the live blocks as leaks, if it is checking.
  void report_leaks() const noexcept;

  /// Counts the contexts that allocate from it.
  std::atomic<std::size_t>& contexts() noexcept { return contexts_; }

  [[nodiscard]] Device device() const noexcept { return device_; }
  [[nodiscard]] const Epoch& epoch() const noexcept { return epoch_; }
  [[nodiscard]] const std::string& spec() const noexcept { return spec_; }
  Budget& budget() noexcept { return budget_; }
  Traits& traits() noexcept { return traits_; }

 private:
  /// More than any machine has addresses for. Below it, no rounding can overflow.
  static constexpr std::size_t largest_request = std::size_t{1} << 47U;

  /// Costs two driver calls, 32 ns: a capture or a reset can begin behind Quarry's back.
  [[nodiscard]] bool is_plain(StreamRef stream) const noexcept {
    if (!plain_.load(std::memory_order_relaxed)) return false;
    const StreamState* state = StreamAccess::state(stream);
    if (state != nullptr && state->device() != device_) return false;
    if (epoch_.is_host()) return true;
    if (a_graph_has_gone.load(std::memory_order_relaxed)) return false;
    if (stream.get() == CU_STREAM_LEGACY) {
      return traits_.self_sufficient ? !forked.load(std::memory_order_relaxed)
                                     : legacy_is_running();
    }
    if (state != nullptr ? !state->born_in(epoch_) : stream.get() == CU_STREAM_PER_THREAD) {
      return false;
    }
    CUstreamCaptureStatus status{};
    return epoch_.alive() && driver.cuStreamIsCapturing(stream, &status) == CUDA_SUCCESS &&
           status == CU_STREAM_CAPTURE_STATUS_NONE;
  }

  void* take(std::size_t bytes, StreamRef stream) {
    return traits_.self_sufficient ? strategy_.do_allocate(bytes, stream)
                                   : take_guarded(bytes, stream);
  }

  void give(Extent extent, StreamRef stream) noexcept {
    if (!traits_.self_sufficient) return give_guarded(extent, stream);
    strategy_.do_deallocate(extent.pointer, extent.bytes, stream);
  }

  [[nodiscard]] bool legacy_is_running() const noexcept;
  void* take_guarded(std::size_t bytes, StreamRef stream);
  void give_guarded(Extent extent, StreamRef stream) noexcept;

  void* allocate_slowly(std::size_t bytes, StreamRef stream, std::size_t alignment);
  void prepare(StreamRef stream);
  void expect_threads_to_end();
  void place(Entry& entry, std::size_t alignment, StreamRef stream, bool must_be_idle);
  void deallocate_slowly(void* pointer, std::size_t bytes, StreamRef stream) noexcept;

  /// A stream of its own, which nobody can be capturing.
  Stream side_stream();

  // In release.cpp.
  void release(Entry entry, StreamRef stream) noexcept;
  void release_in_order(Hold& hold, std::span<const Stream> others, StreamRef stream);
  void await(Hold& hold, StreamRef stream);
  void give_back(const Hold& hold, StreamRef stream);
  void abandon(const Entry& entry) noexcept;
  void collect_from_graphs(bool may_drain);
  static void collect_from_all_graphs() noexcept;

  // In recovery.cpp.
  /// The device whose memory runs out.
  [[nodiscard]] Device home() const noexcept {
    return traits_.host_visible ? Device::host() : device_;
  }
  void* take_or_recover(std::size_t bytes, std::size_t requested, StreamRef stream);
  [[nodiscard]] std::string out_of_memory_message(std::size_t requested) const;

  // Read by every request, and written by none.
  Allocator& strategy_;
  const Device device_;
  const bool counts_blocks_;
  Traits traits_;
  std::atomic<bool> plain_{false};
  const Epoch epoch_;
  Ledger ledger_;

  Meter meter_;
  Budget budget_;
  GraphHolds holds_;
  std::optional<Checker> checker_;
  std::optional<Tracer> tracer_;
  bool poisons_ = false;
  std::string spec_ = "custom";
  std::atomic<std::size_t> contexts_{0};

  std::mutex mutex_;
  std::atomic<bool> enrolled_{false};
  std::atomic<bool> expects_threads_to_end_{false};
  std::optional<Stream> side_stream_;
  Allocator::OutOfMemoryHandler out_of_memory_handler_;
};

}  // namespace quarry::detail
