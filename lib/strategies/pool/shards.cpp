#include "strategies/pool/shards.hpp"

#include <algorithm>
#include <mutex>

namespace quarry::detail {
namespace {

// A stream that is robbed again and again, with few operations of its own in between, is competing
// for too little memory. It is sheltered for a while, so that the pool grows. Robbing another
// thread costs far more, because it interrupts that thread.
constexpr std::uint64_t quick_within_a_thread = 64;
constexpr std::uint64_t quick_between_threads = 16384;
constexpr std::uint64_t grievance_for_shelter = 8;
constexpr std::chrono::milliseconds shelter_time{20};

using Time = std::chrono::steady_clock::time_point;

bool robbed_lately(const Shard& shard, Time now) { return now < shard.robbed_at + shelter_time; }

bool is_sheltered(const Shard& shard, Time now) {
  return shard.grievance >= grievance_for_shelter && robbed_lately(shard, now) && !shard.ended();
}

}  // namespace

Shard& Shards::of(Identity stream) {
  auto found = by_key_.find(stream.key);
  if (found == by_key_.end()) {
    if (retired_.empty()) retired_.emplace_back(store_);
    Shard& shard = retired_.front();
    found = by_key_.emplace(stream.key, retired_.begin()).first;
    active_.splice(active_.end(), retired_, retired_.begin());
    ++newcomers_;
    const std::scoped_lock lock(shard.lock);
    shard.key = stream.key;
    if (stream.state != nullptr) shard.state = stream.state->shared_from_this();
  }
  active_.splice(active_.end(), active_, found->second);
  recent_[stream.key % recent_.size()].store(&active_.back(), std::memory_order_release);
  return active_.back();
}

void Shards::take_turn(Shard& taker) {
  taker.last_user = ThreadSlot::mine();
  Shard* previous = std::exchange(last_taker_, &taker);
  if (previous == nullptr || previous == &taker || previous->last_user != taker.last_user ||
      taker.parked_bytes() != 0 || !epoch_.alive()) {
    return;
  }
  const auto now = std::chrono::steady_clock::now();
  if (is_sheltered(*previous, now)) return;
  const std::scoped_lock lock(previous->lock);
  rob(*previous, Reach::finished, now);
}

std::size_t Shards::collect(const Shard& taker, Reach reach) {
  const auto now = std::chrono::steady_clock::now();
  std::size_t sheltered = 0;
  const bool was_crowded = crowded();
  newcomers_ = 0;
  for (auto next = active_.begin(); next != active_.end();) {
    const auto place = next++;
    Shard& shard = *place;
    if (&shard == &taker) continue;
    if (shard.parked_bytes() != 0) {
      if (!shard.parked_fence->passed()) continue;
      shard.parked->move_all_to(idle_);
    }
    if (reach == Reach::spare && is_sheltered(shard, now)) {
      ++sheltered;
      continue;
    }

    const std::scoped_lock lock(shard.lock);
    rob(shard, reach, now);
    if (shard.dormant() && (was_crowded || shard.ended() || !robbed_lately(shard, now)) &&
        shard.heap.empty() && shard.parked_bytes() == 0) {
      by_key_.erase(shard.key);
      shard.reset();
      retired_.splice(retired_.begin(), active_, place);
    }
    shard.operations_when_visited = shard.operations;
  }
  return sheltered;
}

void Shards::rob(Shard& shard, Reach reach, std::chrono::steady_clock::time_point now) {
  // A stream at work keeps the gaps between its small blocks, which it would only have to fetch
  // back.
  const bool everything = reach == Reach::everything || shard.dormant();
  if (everything ? shard.heap.empty() : !shard.heap.has_spare()) return;
  std::shared_ptr<const Fence> fence = shard.fence();
  if (fence == nullptr) return;

  // Parking keeps later frees from joining these ranges, so even a stream that is never idle gives
  // them up in the end. It can draw on them itself in the meantime.
  Heap* destination = &idle_;
  if (!fence->passed()) {
    if (reach == Reach::finished) return;
    if (shard.parked == nullptr) shard.parked = std::make_unique<Heap>(store_);
    shard.parked_fence = std::move(fence);
    destination = shard.parked.get();
  }
  everything ? shard.heap.move_all_to(*destination) : shard.heap.move_spare_to(*destination);

  const bool same_thread = shard.last_user == ThreadSlot::mine();
  const std::uint64_t since =
      shard.operations - std::exchange(shard.operations_when_robbed, shard.operations);
  if (since >= (same_thread ? quick_within_a_thread : quick_between_threads)) {
    shard.grievance /= 2;
  } else {
    shard.grievance += same_thread ? 1 : grievance_for_shelter / 2;
  }
  shard.robbed_at = now;
}

void Shards::deliver(Taker taker) {
  const std::scoped_lock lock(taker.shard.lock);
  in_transit_.move_all_to(taker.shard.heap);
  taker.shard.note_free(epoch_, taker.stream);
}

bool Shards::borrow(Taker taker, std::size_t size, const std::function<bool()>& enough) {
  for (Shard& shard : active_) {
    if (&shard == &taker.shard) continue;
    {
      const std::scoped_lock lock(shard.lock);
      rob(shard, Reach::spare, std::chrono::steady_clock::now());
    }
    if (shard.parked_bytes() != 0) {
      shard.parked_fence->hold_back(epoch_, taker.stream);
      if (const std::uintptr_t start = in_transit_.draw(*shard.parked, size)) {
        in_transit_.put({start, size});
      } else {
        shard.parked->large().move_to(in_transit_.large());
      }
      deliver(taker);
    }
    if (enough()) return true;
  }
  return false;
}

bool Shards::seize(Taker taker, std::size_t least, const std::function<bool()>& enough) {
  for (Shard& shard : active_) {
    if (&shard == &taker.shard) continue;
    {
      const std::scoped_lock lock(shard.lock);
      if (shard.heap.bytes() + shard.parked_bytes() <= least) continue;
      const std::shared_ptr<const Fence> fence = shard.fence();
      if (fence == nullptr) continue;
      fence->hold_back(epoch_, taker.stream);
      shard.surrender_to(in_transit_);
    }
    deliver(taker);
    if (enough()) return true;
  }
  return false;
}

void Shards::settle(const Shard* skipped) {
  // Memory stays among the unfenced until the waiting is over, so a failure loses nothing.
  bool drain = !unfenced_.empty();
  for (Shard& shard : active_) {
    if (&shard == skipped) continue;
    std::shared_ptr<const Fence> fence;
    {
      const std::scoped_lock lock(shard.lock);
      if (shard.heap.empty() && shard.parked_bytes() == 0) continue;
      if (epoch_.alive()) fence = shard.fence();  // A reset destroys the events.
      shard.surrender_to(unfenced_);
    }
    if (fence != nullptr) fence->wait();
    drain = drain || fence == nullptr;
  }
  if (drain) wait_for_device(epoch_);
  unfenced_.move_all_to(idle_);
}

bool Shards::valid() {
  return idle_.valid() && by_key_.size() == active_.size() &&
         std::ranges::all_of(active_, [](Shard& shard) {
           const std::scoped_lock lock(shard.lock);
           return shard.heap.valid() && (shard.parked == nullptr || shard.parked->valid());
         });
}

}  // namespace quarry::detail
