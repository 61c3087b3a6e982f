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
#include "platform/stream_order.hpp"
#include "pool/placement/address_map.hpp"

namespace quarry::detail {

/// The pages that a stream has freed and may still be at work on, each with a fence behind its
/// last free. The rest of its free memory is idle, whatever the stream has been given since, as it
/// is in the driver's pool.
///
/// Pages that it has taken from another stream are in it too, until that one's work is over.
///
/// It lies beside the stream's heap and moves no memory, so it has no effect on where blocks go. A
/// page stays in it when a new block gets that page.
class PendingFrees {
 public:
  /// For memory whose addresses are not known.
  static constexpr Range everywhere{0, std::size_t{1} << 63U};

  /// A free that gets no fence at once gets a late one, which comes behind the stream's later work
  /// too. Its chunks cannot go back until then. All of a pool's streams add up the sizes of such
  /// chunks in `all_delayed_bytes`.
  PendingFrees(const OrderedStream& stream, const AddressMap& addresses,
               std::atomic<std::size_t>& all_delayed_bytes) noexcept
      : stream(stream), addresses_(addresses), all_delayed_bytes_(all_delayed_bytes) {}
  ~PendingFrees() { all_delayed_bytes_ -= unfenced_bytes_ + late_bytes_; }

  PendingFrees(const PendingFrees&) = delete;
  PendingFrees& operator=(const PendingFrees&) = delete;

  /// Adds the pages under `homes`, which wait for the next `set_fence`.
  void add(Range homes) noexcept;

  /// Adds pages on which `last_fence` is behind all the work already.
  void add_fenced(Range pages);

  /// Adds what another stream has freed, for a block of `needed_bytes`. This one has been made to
  /// wait for that one's `work`, and `fence` comes behind that wait. The pages are idle once the
  /// `work` alone has finished, unless many other takes have left more unused.
  void add_taken(std::vector<Range> homes, std::size_t needed_bytes, const PendingWork& work,
                 std::shared_ptr<const Fence> fence);

  /// Whether one more `add` would have to stand for all addresses.
  [[nodiscard]] bool is_full() const noexcept { return unfenced_count_ == unfenced_.size(); }

  [[nodiscard]] bool has_unfenced() const noexcept { return unfenced_count_ != 0; }
  [[nodiscard]] bool has_unfenced_in(Range bytes) const noexcept;

  /// Leaves those pages to a late fence. False if they need one now.
  [[nodiscard]] bool try_to_delay() noexcept;

  /// Stops counting the chunks behind late fences, if those have passed.
  void forget_late_fences() noexcept;

  /// Takes a fence behind all the stream's frees so far.
  void set_fence(std::shared_ptr<const Fence> fence);

  /// The one from the last `set_fence`.
  [[nodiscard]] const std::shared_ptr<const Fence>& last_fence() const noexcept { return last_; }

  /// An event that nothing waits for any more, or null.
  [[nodiscard]] std::shared_ptr<Fence> take_spare() noexcept;

  /// Whether work may still use any of `bytes`.
  [[nodiscard]] bool is_busy(Range bytes);

  /// The pages that work may still use, `joined`.
  [[nodiscard]] std::vector<Range> busy_ranges();

  /// Whether no page is unfenced, and a look has found that the last fence has passed.
  [[nodiscard]] bool are_known_to_be_over() const noexcept {
    return !has_unfenced() && passed_number_ == last_number_;
  }

  /// False if all that `busy_ranges` last found behind a fence is still busy.
  [[nodiscard]] bool has_progressed();

  struct Split {
    std::shared_ptr<const Fence> earlier;  ///< The last fence before the moment, or null.
    std::vector<Range> later;              ///< The pages of the frees after that, `joined`.
  };
  [[nodiscard]] Split split_at_moment(Moment moment) const;

  const OrderedStream stream;

  /// Covers the unfenced pages, if no fence could be had since the last `add`.
  std::optional<PendingWork> device_work;

 private:
  /// A fence for each smaller free would take as long as the driver's whole free.
  static constexpr std::size_t most_delayed_bytes = driver_pool_step;

  struct Unfenced {
    Range pages;
    Range chunks;  ///< Those that the pages lie in.
  };

  struct Fenced {
    std::uintptr_t end;
    std::uint64_t number;  ///< Of its fence. They pass in this order.
    Moment moment;         ///< When that was recorded, or later.
    std::shared_ptr<const Fence> fence;
  };

  struct Taken {
    PendingWork work;
    std::uint64_t number;  ///< Of this stream's fence behind the take.
    std::size_t unused_bytes;
    std::vector<Range> pages;  ///< Those in which this stream had no pending free of its own.
  };

  using Map = std::map<std::uintptr_t, Fenced>;

  [[nodiscard]] std::span<const Unfenced> unfenced() const noexcept {
    return std::span(unfenced_).first(unfenced_count_);
  }
  [[nodiscard]] Range pages_under(Range homes) const noexcept;
  void drop_finished_takes();
  [[nodiscard]] Map::iterator first_ending_after(std::uintptr_t address) noexcept;
  Map::iterator split_at(std::uintptr_t address);
  Map::iterator erase(Map::iterator entry) noexcept;
  bool has_passed(const Fenced& entry);

  const AddressMap& addresses_;
  std::atomic<std::size_t>& all_delayed_bytes_;
  std::array<Unfenced, 32> unfenced_{};
  std::size_t unfenced_count_ = 0;
  std::size_t unfenced_bytes_ = 0;  // Of their chunks.
  std::size_t delayed_bytes_ = 0;   // The part of those that `try_to_delay` has let wait.
  std::size_t late_bytes_ = 0;      // Of the chunks behind late fences.
  std::shared_ptr<const Fence> last_late_fence_;
  Map fenced_;                    // By their starts. None overlap.
  std::optional<Fenced> oldest_;  // Of those that `busy_ranges` last found.
  std::vector<Taken> takes_;
  std::uint64_t last_number_ = 0;
  Moment last_moment_ = 0;
  std::uint64_t passed_number_ = 0;
  std::shared_ptr<const Fence> last_ = Fence::none();
  std::vector<std::shared_ptr<Fence>> spares_;
};

}  // namespace quarry::detail
