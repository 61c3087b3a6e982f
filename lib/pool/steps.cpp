// Where a request looks for memory when its stream's cache has none, and when the pool grows
// instead.

#include <limits>

#include "pool/pool.hpp"
#include "requests/recovery.hpp"

namespace quarry::detail {
namespace {

using Threads = Handover::Threads;
using Waits = Handover::Waits;

/// Programs count on their streams' not waiting for each other while there is room to grow.
constexpr Slack while_there_is_room{std::numeric_limits<double>::infinity()};

}  // namespace

const std::array<Pool::Step, 9> Pool::steps{{
    {"Collect what this thread's other streams have finished with",
     policy.slack_for(Effort::handover), false, &Pool::take_from_own_thread},
    {"Collect what other threads' streams have finished with",
     policy.slack_for(Effort::interruption), false, &Pool::take_from_other_threads},
    {"Join free ranges and chunks of any class, or use an alias again",
     {0},
     false,
     &Pool::take_joined},
    {"Remap free chunks, or exchange them for smaller ones", policy.slack_for(Effort::remapping),
     true, &Pool::take_remapped},
    {"Join all idle memory", {policy.hole_slack}, true, &Pool::take_from_all_idle},
    {"Use a hole among blocks of another size",
     {policy.most_slack},
     true,
     &Pool::take_from_any_class},
    {"Make the stream wait for the oldest work on a range that fits", while_there_is_room, true,
     &Pool::take_behind_one_stream},
    {"Make the stream wait for others, and join their memory", while_there_is_room, true,
     &Pool::take_behind_streams},
    {"Wait for the device, join all free memory, and start again", while_there_is_room, true,
     &Pool::await_the_device},
}};

std::uintptr_t Pool::take_in_steps(Request& request) {
  follow_demand(request);
  if (const auto start = handover_.take_safe(request)) return start;

  // A request that can never fit must not empty the other streams' caches.
  if (request.size > reserved_bytes() / policy.chunks_in_class) next_count_ = 0;
  if (request.live_bytes == 0) count_live_bytes(request, request.size);
  if (!growth_.could_hold(request.live_bytes, request.size)) return 0;
  table_.lacked_addresses = false;
  const ContextGuard guard(epoch());
  const std::uint64_t moved_before = table_.chunks_moved;
  const AtScopeEnd note_effort([&] {
    demand_.note_effort(Effort::remapping, static_cast<double>(table_.chunks_moved - moved_before));
  });

  bool remaps = false;
  std::size_t tried_room = 0;
  for (const Step& step : steps) {
    const std::size_t room = room_within(request, step.slack);
    const bool may_grow = room > tried_room && room >= addresses_.page();
    // Another thread may have mapped what this one needs.
    if ((may_grow || step.maps) && request.lock_mapping()) {
      request.live_bytes = 0;
      return take_in_steps(request);
    }
    if (may_grow) {
      if (const auto start = remaps ? take_remapped(request, room) : take_grown(request, room))
        return start;
      if (remaps) tried_room = room;
    }
    if (const auto start = (this->*step.take)(request)) return start;
    remaps = step.maps;
  }
  return 0;
}

void Pool::follow_demand(Request& request) {
  StreamCache& cache = request.cache;
  if (const auto loss = std::exchange(cache.loss, std::nullopt))
    demand_.note_effort(loss->effort, loss->amount);
  const Recent& recent = demand_.recent();
  handover_.pass_turn(request, policy.excess(recent, Effort::handover) == 0 &&
                                   static_cast<double>(reserved_bytes()) <=
                                       policy.allowed_bytes(recent, {policy.hole_slack}, 0));
  if (!request.is_shared()) return;
  if (gaps_for(request) == Handover::Gaps::left ||
      request.own().bytes() > cache.arena.idle.of_class(0).bytes()) {
    cache.least_fast = 0;
  } else if (cache.reported_frees > cache.frees_when_shared + policy.frees_per_fence) {
    handover_.collect_own(request, Handover::Gaps::taken);
  }
}

// Counting looks at every stream, so it is done the less often the more there are.
void Pool::count_live_bytes(Request& request, std::size_t added) {
  constexpr std::size_t streams_per_request = 16;
  if (slow_requests_ < next_count_) return;
  next_count_ = slow_requests_ + caches_.queue().size() / streams_per_request;
  request.live_bytes = caches_.live_bytes() + added;
}

// How many bytes the pool may add.
std::size_t Pool::room_within(const Request& request, const Slack& slack) const noexcept {
  Recent recent = demand_.recent();
  recent.peak_bytes = std::max(recent.peak_bytes, request.live_bytes);
  recent.streams = caches_.size();
  const double room =
      policy.allowed_bytes(recent, slack, request.size) - static_cast<double>(reserved_bytes());
  const auto most = static_cast<double>(std::min(reserved_counter().room(), largest_request));
  return static_cast<std::size_t>(std::clamp(room, 0.0, most));
}

Handover::Gaps Pool::gaps_for(const Request& request) const noexcept {
  const bool needs_gaps =
      request.size_class == 0 && room_within(request, {policy.tight_slack}) < addresses_.page();
  return needs_gaps ? Handover::Gaps::taken : Handover::Gaps::left;
}

std::size_t Pool::minor_bytes(const Request& request) const noexcept {
  return request.is_hard_pressed
             ? 0
             : static_cast<std::size_t>(policy.minor_share * static_cast<double>(reserved_bytes()));
}

// A small block gets no chunk that is larger than one made for it would be, since it pins all of
// it.
Holes::Foreign Pool::foreign_chunks_for(const Request& request) const noexcept {
  return {request.size_class == large_class ? policy.most_chunk : growth_.chunk_size(request),
          minor_bytes(request)};
}

// A framework's stream 0 may be a green context's, which is out of reach, so the host waits
// instead. Nothing waits for memory that the caller can do without.
Waits Pool::waits_in_a_shortage(const Request& request) noexcept {
  return !request.cache.has_fences() || request_is_optional ? Waits::never : Waits::allowed;
}

std::uintptr_t Pool::take_from_own_thread(Request& request) {
  return handover_.take_finished(request, Threads::own, gaps_for(request));
}

std::uintptr_t Pool::take_from_other_threads(Request& request) {
  if (const auto start = handover_.take_one_range(request, Threads::others, Waits::never))
    return start;
  return handover_.take_finished(request, Threads::others, gaps_for(request));
}

std::uintptr_t Pool::take_joined(Request& request) {
  Holes holes = handover_.holes(request, foreign_chunks_for(request));
  const std::uintptr_t start = holes.take_best_fit(request.size);
  return start != 0 || holes.all().empty() ? start : aliases_.reuse(request, holes);
}

std::uintptr_t Pool::take_remapped(Request& request) {
  if (const auto start = take_remapped(request, 0)) return start;
  // Idle chunks that are too large for the block make way for smaller ones.
  if (request.size_class == large_class ||
      addresses_.bytes_of(request.owner()) < minor_bytes(request) ||
      handover_.holes(request, {policy.most_chunk, 0}).all().empty()) {
    return 0;
  }
  handover_.collect_own(request, Handover::Gaps::left);
  const std::size_t released =
      growth_.release_idle(request, request.size, 1, growth_.chunk_size(request));
  return released != 0 ? take_grown(request, released) : 0;
}

std::uintptr_t Pool::take_from_all_idle(Request& request) {
  // At the limit, the steps that wait find the idle memory too, and mostly with fewer fences.
  const bool is_full = reserved_counter().room() < addresses_.page();
  return is_full && waits_in_a_shortage(request) == Waits::allowed
             ? 0
             : take_merged(request, Waits::never);
}

std::uintptr_t Pool::take_from_any_class(Request& request) {
  return handover_.take_from_any_class(request);
}

std::uintptr_t Pool::take_behind_one_stream(Request& request) {
  return waits_in_a_shortage(request) == Waits::allowed
             ? handover_.take_one_range(request, Threads::all, Waits::allowed)
             : 0;
}

std::uintptr_t Pool::take_behind_streams(Request& request) {
  constexpr std::size_t most_single_streams = 8;
  if (waits_in_a_shortage(request) == Waits::never) return 0;
  for (std::size_t count = 0;
       count < most_single_streams && handover_.take_over_next_stream(request); ++count) {
    if (const auto start = handover_.take_safe(request)) return start;
    if (const auto start = take_joined(request)) return start;
    if (const auto start = take_remapped(request, 0)) return start;
  }
  if (const auto start = take_merged(request, Waits::allowed)) return start;
  if (const auto start = take_from_any_class(request)) return start;
  return take_remapped(request, reserved_counter().room());
}

std::uintptr_t Pool::await_the_device(Request& request) {
  if (request_is_optional) return 0;
  if (table_.is_congested()) request.awaited = table_.pending_work().front();
  handover_.await_the_rest(request, waits_in_a_shortage(request));
  return 0;
}

std::uintptr_t Pool::take_merged(Request& request, Waits waits) {
  request.is_hard_pressed = true;
  handover_.merge_all(request, waits);
  if (const auto start = handover_.take_safe(request, FreeSet::all)) return start;
  if (const auto start = take_joined(request)) return start;
  return take_remapped(request);
}

std::uintptr_t Pool::take_grown(Request& request, std::size_t most_added) {
  Holes holes = growth_.holes(request, Holes::no_foreign);
  if (const auto start = holes.take_best_fit(request.size)) return start;
  const Site site = growth_.site_for(request, holes, request.size);
  return site.missing <= most_added
             ? keep_hole(request, site, growth_.fill(request, holes, site), true)
             : 0;
}

// Moves free chunks or makes an alias of them, and may grow by what they lack.
std::uintptr_t Pool::take_remapped(Request& request, std::size_t most_added) {
  const bool may_remap = request.size > addresses_.page();  // Any one chunk holds a smaller block.
  if (!may_remap) return most_added != 0 ? take_grown(request, most_added) : 0;
  unmap_some(request);
  Holes holes = growth_.holes(request, foreign_chunks_for(request));
  if (const auto start = holes.take_best_fit(request.size)) return start;
  if (table_.is_congested()) return take_grown(request, most_added);

  const Site site = growth_.site_for(request, holes, request.size);
  ChunkList moved = holes.chunks_to_move(site);
  if (moved.size() > policy.most_remapped_chunks &&
      site.missing <= room_within(request, {policy.most_slack})) {
    return take_grown(request, site.missing);
  }
  const bool can_move = moved.empty() || table_.can_move();
  const std::size_t lacking = site.missing - std::min(site.missing, total_size(moved));
  // An alias maps the whole block, but serves each round of a loop. A move maps only what is
  // missing, but serves once, as growth does.
  const bool is_mostly_new = static_cast<double>(total_size(moved)) <
                             policy.least_saving * static_cast<double>(request.size);
  const bool has_room_for_alias = !moved.empty() && aliases_.make_room();
  if ((has_room_for_alias && (lacking == 0 || !is_mostly_new)) || !can_move ||
      lacking > most_added || site.gap.empty()) {
    return take_aliased(request, holes, most_added);
  }
  const bool is_new = moved.empty();
  return keep_hole(request, site, growth_.fill(request, holes, site, std::move(moved)), is_new);
}

// More than the request can add, so that unused mappings dwindle with no long pause.
void Pool::unmap_some(Request& request) {
  table_.unmap_finished(request, 2 + (request.size / growth_.chunk_size(request)));
}

std::uintptr_t Pool::take_aliased(Request& request, Holes& holes, std::size_t most_added) {
  const auto [start, lacking] = aliases_.make(request, holes);
  if (lacking == 0 || lacking > most_added || !growth_.add_chunks(request, lacking)) return start;
  return take_remapped(request, 0);
}

// Takes the block from the start of a hole that was made at `site`.
std::uintptr_t Pool::keep_hole(Request& request, const Site& site, Range hole, bool is_new) {
  if (hole.empty()) return 0;
  // New memory that the stream has no use for is idle, unless it ends in a range that may not be.
  const bool keeps_all =
      !is_new || !site.right.empty() ||
      (request.size_class == large_class && handover_.has_the_turn(request.cache));
  const std::size_t kept = keeps_all ? hole.size : std::min(hole.size, request.run());
  if (request.size_class != large_class) request.cache.taken_bytes += kept;
  if (kept > request.size) request.own().put(between(hole.start + request.size, hole.start + kept));
  if (kept < hole.size) request.cache.arena.idle.put(hole.after(kept));
  return hole.start;
}

}  // namespace quarry::detail
