#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "platform/fence.hpp"
#include "pool/placement/address_map.hpp"

namespace quarry::detail {

/// The chunks in which a stream has freed memory that it may still be at work on, each with a fence
/// behind its last free. The rest of its free memory is idle, whatever the stream has been given
/// since, as it is in the driver's pool.
///
/// It lies beside the stream's heap and moves no memory, so it has no effect on where blocks go. A
/// chunk stays in it when a new block goes there.
class PendingFrees {
 public:
  /// For memory whose addresses are not known.
  static constexpr Range everywhere{0, std::size_t{1} << 63U};

  /// All of a pool's streams add up their unfenced chunks in `all_unfenced_bytes`.
  PendingFrees(const AddressMap& addresses, std::atomic<std::size_t>& all_unfenced_bytes) noexcept
      : addresses_(addresses), all_unfenced_bytes_(all_unfenced_bytes) {}
  ~PendingFrees() { drop_unfenced(); }

  PendingFrees(const PendingFrees&) = delete;
  PendingFrees& operator=(const PendingFrees&) = delete;

  /// Adds the chunks under `homes`, which wait for the next `set_fence`.
  void add(Range homes) noexcept;

  [[nodiscard]] bool has_unfenced() const noexcept { return unfenced_count_ != 0; }
  [[nodiscard]] bool has_unfenced_in(Range bytes) const noexcept;

  /// Whether those chunks may not be left to a later fence, which would come behind the stream's
  /// later work too.
  [[nodiscard]] bool needs_fence() const noexcept {
    return has_unfenced() && all_unfenced_bytes_ > most_unfenced_bytes;
  }

  /// Takes a fence behind all the stream's frees so far.
  void set_fence(std::shared_ptr<const Fence> fence);

  /// The one from the last `set_fence`.
  [[nodiscard]] const std::shared_ptr<const Fence>& last_fence() const noexcept { return last_; }

  /// An event that nothing waits for any more, or null.
  [[nodiscard]] std::shared_ptr<Fence> take_spare() noexcept;

  /// Whether work may still use any of `bytes`.
  [[nodiscard]] bool is_busy(Range bytes);

  /// The chunks that work may still use, by their starts. They may overlap.
  [[nodiscard]] std::vector<Range> busy_ranges();

  /// False if all that `busy_ranges` last found behind a fence is still busy.
  [[nodiscard]] bool has_progressed();

  /// Covers the unfenced chunks, if no fence could be had since the last `add`.
  std::optional<PendingWork> device_work;

 private:
  /// A fence for each smaller free would take as long as the driver's whole free.
  static constexpr std::size_t most_unfenced_bytes = driver_pool_step;

  /// What chunks add to that sum, which must not overflow.
  static constexpr std::size_t weight_of(Range chunks) noexcept {
    return std::min(chunks.size, 2 * most_unfenced_bytes);
  }

  struct Fenced {
    std::uintptr_t end;
    std::uint64_t number;  ///< Of its fence. They pass in this order.
    std::shared_ptr<const Fence> fence;
  };
  using Map = std::map<std::uintptr_t, Fenced>;

  [[nodiscard]] std::span<const Range> unfenced() const noexcept {
    return std::span(unfenced_).first(unfenced_count_);
  }
  void drop_unfenced(std::size_t kept = 0) noexcept;
  [[nodiscard]] Map::iterator first_ending_after(std::uintptr_t address) noexcept;
  Map::iterator split_at(std::uintptr_t address);
  Map::iterator erase(Map::iterator entry);
  bool has_passed(const Fenced& entry);

  const AddressMap& addresses_;
  std::atomic<std::size_t>& all_unfenced_bytes_;
  std::array<Range, 32> unfenced_{};
  std::size_t unfenced_count_ = 0;
  Map fenced_;                    // By their starts. None overlap.
  std::optional<Fenced> oldest_;  // Of those that `busy_ranges` last found.
  std::uint64_t last_number_ = 0;
  std::uint64_t passed_number_ = 0;
  std::shared_ptr<const Fence> last_ = Fence::none();
  std::vector<std::shared_ptr<Fence>> spares_;
};

}  // namespace quarry::detail
