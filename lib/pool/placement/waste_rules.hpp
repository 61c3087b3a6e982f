#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "pool/placement/policy.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {

/// Decides when the pool grows although it has free memory. Each way of reusing that memory costs
/// time, so the pool may waste more once it has spent that time, up to a bound.
///
/// The `grows_before` methods take the bytes that are reserved and those that would be added.
class WasteRules {
 public:
  /// Notes what is live if the present request succeeds. Commit the result when it has, or else the
  /// peak goes back to what it was.
  [[nodiscard]] auto expect_live(std::size_t bytes, std::size_t blocks) noexcept {
    const double before = std::exchange(peak_, std::max(peak_, static_cast<double>(bytes)));
    blocks_ = static_cast<double>(blocks);
    return Rollback([this, before] { peak_ = before; });
  }

  void note_allocations(std::uint64_t count) noexcept {
    repay(debt_ns_, policy.allowed_ns * count);
    repay(thread_debt_ns_, policy.allowed_other_thread_ns * count);
  }
  void note_handover(std::size_t ranges) noexcept {
    debt_ns_ += policy.fence_ns + policy.range_ns * ranges;
  }
  void note_other_thread() noexcept { thread_debt_ns_ += policy.other_thread_ns; }
  void note_growth(std::size_t bytes) noexcept {
    for (double* debt : {&debt_ns_, &thread_debt_ns_}) repay(*debt, price_of(bytes));
  }
  void note_move(std::size_t chunks) noexcept { moves_ += static_cast<double>(chunks); }

  /// Whether to grow rather than look at what other streams have finished with.
  [[nodiscard]] bool grows_before_handover(std::size_t reserved, std::size_t added) const noexcept {
    return debt_ns_ >= price_of(added) &&
           is_within(reserved + added, policy.debt_waste * peak_ + policy.extra_bytes);
  }

  /// Whether to grow rather than look at the streams of other threads.
  [[nodiscard]] bool grows_before_interrupting(std::size_t reserved,
                                               std::size_t added) const noexcept {
    return thread_debt_ns_ >= price_of(added) && is_within(reserved + added, most_waste());
  }

  /// Whether to grow rather than use the free chunks of another class, or map them again.
  [[nodiscard]] bool grows_before_moving(std::size_t reserved, std::size_t added) const noexcept {
    return is_within(reserved + added, moving_allowance());
  }

  /// Whether to grow rather than take the gaps between other streams' blocks.
  [[nodiscard]] bool grows_before_sharing(std::size_t reserved, std::size_t added) const noexcept {
    return is_within(reserved + added,
                     std::max(policy.gap_waste * peak_, moving_allowance()) + policy.extra_bytes);
  }

  /// Whether to grow rather than search all streams for memory that they are done with.
  [[nodiscard]] bool grows_before_searching(std::size_t reserved,
                                            std::size_t added) const noexcept {
    return is_within(reserved + added,
                     std::max<double>(policy.search_waste * peak_, 2 * policy.extra_bytes));
  }

  /// Whether to grow rather than join the idle memory of all streams. It is the last rule: past it,
  /// the pool grows only if that leaves no hole that fits, and too few whole chunks.
  [[nodiscard]] bool grows_before_merging(std::size_t reserved, std::size_t added) const noexcept {
    return is_within(reserved + added, most_waste()) || grows_before_searching(reserved, added);
  }

  /// Whether handovers have lately cost more than they may.
  [[nodiscard]] bool has_debt() const noexcept { return debt_ns_ > policy.other_thread_ns; }

 private:
  static double price_of(std::size_t bytes) noexcept {
    const std::size_t chunks = 1 + bytes / policy.extra_bytes;
    return policy.chunk_ns * static_cast<double>(chunks);
  }

  static void repay(double& debt, double ns) noexcept { debt = std::max(0.0, debt - ns); }

  [[nodiscard]] double moving_allowance() const noexcept {
    const double earned = std::max(moves_ - policy.free_moves, 0.0) * policy.waste_per_move;
    return std::min({(policy.free_waste + earned) * peak_, policy.debt_waste * peak_,
                     policy.moving_waste * peak_ + blocks_ * policy.moving_bytes_per_block});
  }

  [[nodiscard]] double most_waste() const noexcept {
    return policy.most_waste * peak_ + policy.extra_bytes;
  }

  [[nodiscard]] bool is_within(std::size_t total, double waste) const noexcept {
    return static_cast<double>(total) <= peak_ + waste;
  }

  double peak_ = 0;
  double blocks_ = 0;
  double debt_ns_ = 0;  // What handovers have cost beyond what is allowed.
  double thread_debt_ns_ = 0;
  double moves_ = 0;
};

}  // namespace quarry::detail
