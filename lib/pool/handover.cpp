#include "pool/handover.hpp"

#include "platform/barrier.hpp"

namespace quarry::detail {

std::uintptr_t Handover::take_safe(Request& request, std::size_t tries) {
  StreamCache& cache = request.cache;
  cache.heap.empty_stacks();
  for (Arena& arena : arenas_) unseal_if_finished(arena.unfenced, arena);
  Heap* best = nullptr;
  std::size_t best_size = FreeSet::all;
  for (Heap* heap : {&cache.heap, cache.sealed_heap(), &cache.arena.idle}) {
    if (heap == nullptr || (best != nullptr && !request.is_shared())) continue;
    const std::size_t size = heap->of_class(request.size_class).fit(request.size, tries);
    if (size == 0 || size >= best_size) continue;
    best = heap;
    best_size = size;
  }
  if (best == &cache.heap) return request.own().cut(request.size, request.size, tries).start;
  return best != nullptr ? cut_block(request, *best, tries) : 0;
}

// Idle memory that a stream takes is lost to the others for as long as that stream is busy. So any
// sign of work side by side puts an end to this for a while.
void Handover::pass_turn(Request& request, bool is_allowed) {
  StreamCache& own = request.cache;
  const ThreadSlot* thread = std::exchange(last_thread_, own.thread);
  const bool had_the_turn = std::exchange(has_the_turn_, nullptr) == &own;
  if (requests_until_calm_ != 0) --requests_until_calm_;
  if (thread != nullptr && thread != own.thread) requests_until_calm_ = policy.calm_requests;
  requests_in_a_row_ = std::exchange(last_cache_, &own) == &own ? requests_in_a_row_ + 1 : 0;
  const bool is_alone = requests_in_a_row_ >= policy.calm_requests;
  // Streams that share must all see the large ranges, or they would fill them with small blocks.
  if (!is_allowed || (own.is_sharing && !is_alone) || requests_until_calm_ != 0) return;
  if (!had_the_turn && !collect_own_thread(own)) {
    requests_until_calm_ = policy.calm_requests;
    return;
  }
  has_the_turn_ = &own;
  // Gaps that stayed in the idle heap could not join the blocks that are freed beside them.
  // But a program's next wait might have to take them from this stream again, one by one.
  Heap& idle = own.arena.idle;
  const bool takes_gaps = is_alone && own.pending_frees == nullptr;
  ranges_moved += takes_gaps ? idle.move_all_to(own.heap) : idle.move_without_gaps(own.heap);
}

// Returns whether the thread's other streams have finished with all their large ranges.
bool Handover::collect_own_thread(const StreamCache& own) {
  if (caches_.queue().size() > policy.calm_requests) return false;  // It would look at too many.
  return std::ranges::all_of(caches_.queue(), [&](StreamCache& cache) {
    if (&cache == &own || cache.thread != own.thread || &cache.arena != &own.arena) return true;
    const std::scoped_lock lock(cache.lock);
    const std::uint64_t ranges_before = ranges_moved;
    const Found found = collect(cache, Gaps::left);
    note_loss(cache, ranges_before);
    // Its next turn must not begin with whatever it happens to free until then.
    if (found == Found::finished) cache.close_fast_path();
    return found == Found::finished ||
           (found == Found::nothing && !cache.heap.has_more_than_gaps());
  });
}

std::uintptr_t Handover::take_from_any_class(Request& request) {
  for (unsigned size_class = 0; size_class < class_count; ++size_class) {
    for (Heap* heap :
         {&request.cache.heap, request.cache.sealed_heap(), &request.cache.arena.idle}) {
      if (heap == nullptr) continue;
      if (const auto start = heap->of_class(size_class).cut(request.size, request.size).start)
        return start;
    }
  }
  return 0;
}

Holes Handover::holes(Request& request, const Holes::Foreign& foreign,
                      std::span<const std::uintptr_t> edges) {
  Holes holes(addresses_, request.cache.heap, request.size_class);
  const auto add = [&](Heap& heap) {
    if (!heap.empty()) holes.add(heap, foreign);
  };
  request.cache.heap.empty_stacks();
  add(request.cache.heap);
  if (Heap* sealed = request.cache.sealed_heap()) add(*sealed);
  for (Arena& arena : arenas_) {
    unseal_if_finished(arena.unfenced, arena);
    const Arena& own = request.cache.arena;
    if (&arena == &own || (arena.trades_with(own) && arena.can_release())) add(arena.idle);
  }
  holes.join(edges);
  return holes;
}

// Visits up to `most` caches that can be fenced, until `visit` has a result.
template <class Visit>
std::uintptr_t Handover::visit_others(const Request& request, Threads threads, std::size_t most,
                                      const Visit& visit) {
  auto next = caches_.queue().begin();
  for (std::size_t left = std::min(most, caches_.queue().size()); left != 0; --left) {
    const auto cache = next++;
    const bool is_own = cache->thread == ThreadSlot::mine() || cache->has_ended();
    if (&*cache == &request.cache || threads == (is_own ? Threads::others : Threads::own)) continue;
    if (!cache->has_fences()) continue;
    const std::scoped_lock lock(cache->lock);
    const std::uint64_t ranges_before = ranges_moved;
    const std::optional<std::uintptr_t> result = visit(*cache);
    note_loss(*cache, ranges_before);
    caches_.requeue(cache);
    if (result) return *result;
  }
  return 0;
}

void Handover::note_loss(StreamCache& cache, std::uint64_t ranges_before) const noexcept {
  // A stream that has freed nothing would have had to come back in any case.
  if (ranges_moved == ranges_before || cache.reported_frees == 0) return;
  const double in_fences =
      static_cast<double>(ranges_moved - ranges_before) / policy.ranges_per_fence;
  cache.loss = cache.thread == ThreadSlot::mine()
                   ? StreamCache::Loss{Effort::handover, 1 + in_fences}
                   : StreamCache::Loss{Effort::interruption, 1};
}

std::uintptr_t Handover::take_finished(Request& request, Threads threads, Gaps gaps) {
  constexpr std::size_t most_streams = 512;  // The queue turns, so the next request sees others.
  constexpr std::size_t most_busy = 8;
  std::size_t busy = 0;
  return visit_others(
      request, threads, most_streams, [&](StreamCache& cache) -> std::optional<std::uintptr_t> {
        const Found found = collect(cache, gaps);
        if (found == Found::nothing) return std::nullopt;
        const std::uintptr_t start = cut_block(request, request.cache.arena.idle);
        if (found == Found::busy) ++busy;
        return start != 0 || busy == most_busy ? std::optional(start) : std::nullopt;
      });
}

std::uintptr_t Handover::take_one_range(Request& request, Threads threads, Waits waits) {
  const auto fits = [&](Heap& heap) {
    return heap.of_class(request.size_class).fit(request.size, usual_tries) != 0;
  };
  if (waits == Waits::allowed) caches_.sort_by_age();
  return visit_others(
      request, threads, FreeSet::all, [&](StreamCache& cache) -> std::optional<std::uintptr_t> {
        // A stream that frees other streams' blocks has no use for the rest, so all of it is
        // collected.
        if (waits == Waits::never && cache.live_bytes < 0) return std::nullopt;
        caches_.report(cache);
        const bool is_sealed = cache.has_sealed() && fits(cache.sealed->heap);
        if (&cache.arena != &request.cache.arena || !(is_sealed || fits(cache.heap)))
          return std::nullopt;
        ++fences;
        const PendingWork work = is_sealed ? cache.sealed->work : cache.pending_work(epoch_);
        Heap& source = is_sealed ? cache.sealed->heap : cache.heap;
        const bool is_idle = work.is_finished();
        if (!is_idle && (waits == Waits::never || work.fence() == nullptr)) return std::nullopt;
        ++ranges_moved;
        if (is_idle) return cut_block(request, source);
        ++stream_waits;
        work.fence()->hold_back(epoch_, request.stream);
        // Any more than the block would make whoever needs it next wait for this stream as well.
        // So nothing is left unused, and it counts as this stream's own pending free.
        const Range block =
            source.of_class(request.size_class).cut(request.size, request.size, usual_tries);
        request.cache.note_busy(epoch_, request.stream, block);
        request.cache.note_use(epoch_, request.stream);
        return block.start;
      });
}

bool Handover::take_over_next_stream(Request& request) {
  const auto take_over = [&](StreamCache& cache) -> std::optional<std::uintptr_t> {
    reopen(cache);
    const Found found = collect(cache, Gaps::left);
    if (found == Found::finished) return 1;
    if (found == Found::nothing || !take_sealed(request, cache, request.size)) return std::nullopt;
    return 1;
  };
  return visit_others(request, Threads::all, FreeSet::all, take_over) != 0;
}

void Handover::merge_all(Request& request, Waits waits) {
  StreamCache& own = request.cache;
  for (StreamCache& cache : caches_.queue()) {
    if (&cache == &own || !cache.has_fences()) continue;
    const std::scoped_lock lock(cache.lock);
    const std::uint64_t ranges_before = ranges_moved;
    if (waits == Waits::allowed) reopen(cache);
    if (collect(cache, Gaps::taken) == Found::busy && waits == Waits::allowed)
      take_sealed(request, cache, FreeSet::all);
    note_loss(cache, ranges_before);
  }

  own.heap.empty_stacks();
  reopen(own);
  if (own.heap.empty()) return;
  // Idle memory that joins a busy stream's is lost to the others, so that is left to a shortage.
  if (own.pending_work(epoch_).is_finished()) {
    ranges_moved += own.heap.move_all_to(own.arena.idle);
  } else if (waits == Waits::allowed && own.pending_frees == nullptr) {
    ranges_moved += own.arena.idle.move_all_to(own.heap);
  } else if (waits == Waits::allowed) {  // What it takes has to be sorted out again one by one.
    for (unsigned each = 0; each < class_count; ++each)
      ranges_moved += own.arena.idle.of_class(each).move_neighbours_to(own.heap.of_class(each));
  }
}

void Handover::await_the_rest(Request& request, Waits waits) {
  for (StreamCache& cache : caches_.queue()) {
    const bool is_own = &cache == &request.cache;
    // Its own memory is taken only to join the idle memory, which it has done in these two cases.
    if (is_own && (waits == Waits::allowed || request.has_waited)) continue;
    std::unique_lock lock(cache.lock, std::defer_lock);
    if (!is_own) lock.lock();
    cache.heap.empty_stacks();
    reopen(cache);
    if (!cache.heap.empty()) ranges_moved += cache.heap.move_all_to(unfenced(cache.arena));
    cache.taken_bytes = 0;
  }
  if (request.awaited || request.has_waited || !pass_on_without_waiting(request.cache.arena)) {
    if (auto work = unfenced_work()) request.awaited = std::move(work);
  } else {
    request.awaited = PendingWork();
  }
}

// Only in an arena that keeps its chunks to itself, since any other could unmap them.
bool Handover::pass_on_without_waiting(Arena& arena) {
  if (arena.exportable() == Exportable::no || arena.unfenced.heap.empty()) return false;
  std::shared_ptr<const Fence> fence = place_barrier(epoch_);
  if (fence == nullptr) return false;
  arena.earlier_work = PendingWork(epoch_, std::move(fence));
  ranges_moved += arena.unfenced.heap.move_all_to(arena.idle);
  return true;
}

Heap& Handover::unfenced(Arena& arena) noexcept {
  unseal_if_finished(arena.unfenced, arena);  // That has no fence, so it makes no CUDA call.
  arena.unfenced.work = PendingWork(epoch_);
  return arena.unfenced.heap;
}

std::optional<PendingWork> Handover::unfenced_work() {
  for (Arena& arena : arenas_) {
    if (!unseal_if_finished(arena.unfenced, arena) || !arena.earlier_work.is_finished() ||
        (arena.arrival && !arena.arrival->is_finished())) {
      return PendingWork(epoch_);
    }
  }
  return std::nullopt;
}

void Handover::sweep() {
  constexpr std::size_t swept_streams = 4;  // For each new one, so the dead cannot pile up.
  auto& queue = caches_.queue();
  for (std::size_t step = 0; step < swept_streams && queue.size() > swept_streams; ++step) {
    StreamCache& cache = queue.front();
    if (cache.state != nullptr && !cache.has_ended()) {
      queue.splice(queue.end(), queue, queue.begin());
      continue;
    }
    const std::scoped_lock lock(cache.lock);
    caches_.report(cache);
    if (!cache.was_used || cache.has_ended()) collect(cache, Gaps::taken);
    caches_.requeue(queue.begin());
  }
}

std::vector<PendingWork> Handover::seal_all() {
  std::vector<PendingWork> pending;
  for (StreamCache& cache : caches_.queue()) {
    const std::scoped_lock lock(cache.lock);
    reopen(cache);
    if (collect(cache, Gaps::taken) == Found::busy) pending.push_back(cache.sealed->work);
    if (!cache.heap.empty()) cache.heap.move_all_to(unfenced(cache.arena));
  }
  if (auto work = unfenced_work()) pending.push_back(std::move(*work));
  return pending;
}

bool Handover::collect_from(Arena& arena) {
  requests_until_calm_ = policy.calm_requests;  // Or the next request would take it all again.
  has_the_turn_ = nullptr;
  unseal_if_finished(arena.unfenced, arena);
  bool has_busy = false;
  for (StreamCache& cache : caches_.queue()) {
    if (&cache.arena != &arena) continue;
    const std::scoped_lock lock(cache.lock);
    if (cache.pending_frees != nullptr && !cache.pending_work(epoch_).is_finished()) {
      collect_beside_frees(cache, Gaps::taken);  // A seal would split its heap for no gain.
    } else {
      collect(cache, Gaps::taken);
    }
    // A stream that is being captured has no fence, and keeps its memory.
    has_busy |= cache.has_sealed() || !cache.heap.empty();
  }
  return has_busy;
}

void Handover::collect_all() {
  for (Arena& arena : arenas_) {
    unseal_if_finished(arena.unfenced, arena);
    if (arena.earlier_work.is_finished()) arena.earlier_work = {};
  }
  auto next = caches_.queue().begin();
  for (std::size_t left = caches_.queue().size(); left != 0; --left) {
    const auto cache = next++;
    if (cache->sealed != nullptr && unseal_if_finished(*cache->sealed, cache->arena))
      cache->sealed = nullptr;
    const std::scoped_lock cache_lock(cache->lock);
    cache->loss.reset();
    // At the limit, streams that stopped sharing after each refusal would bring on more.
    if (reserved_.room() >= addresses_.page()) cache->set_sharing(false);
    if (cache->state != nullptr && !cache->has_ended()) {
      if (!cache->records_each_free()) cache->event = nullptr;  // It is only a spare.
      continue;
    }
    caches_.report(*cache);
    cache->was_used = false;  // If it is empty, it is retired, and its event with it.
    caches_.requeue(cache);
  }
}

// Moves a locked cache's finished memory into the idle heap, and seals what is busy. Without the
// gaps, that is a batch of the ranges that may hold a chunk. Memory that has no fence stays.
Handover::Found Handover::collect(StreamCache& cache, Gaps gaps) {
  caches_.report(cache);
  cache.heap.empty_stacks();
  const bool had_sealed = cache.has_sealed();
  const bool had_idle = cache.pending_frees != nullptr && collect_beside_frees(cache, gaps);
  fences += had_sealed ? 1 : 0;
  if (cache.sealed != nullptr && !unseal_if_finished(*cache.sealed, cache.arena))
    return Found::busy;
  const Found otherwise = had_sealed || had_idle ? Found::finished : Found::nothing;
  const bool takes_all = gaps == Gaps::taken || cache.has_ended();
  if (takes_all ? cache.heap.empty() : !cache.heap.has_more_than_gaps()) return otherwise;
  ++fences;
  PendingWork work = cache.pending_work(epoch_);
  if (work.fence() == nullptr) return otherwise;

  const bool is_finished = work.is_finished();
  if (!is_finished) {
    if (cache.sealed == nullptr)
      cache.sealed = std::make_unique<SealedHeap>(addresses_, store_, cache.arena.number);
    cache.sealed->work = std::move(work);
  }
  Heap& target = is_finished ? cache.arena.idle : cache.sealed->heap;
  const std::size_t moved =
      takes_all ? cache.heap.move_all_to(target) : cache.heap.move_without_gaps(target);
  ranges_moved += moved;
  cache.taken_bytes = 0;
  // A stream that has few gaps saves little by sharing, which only a limit makes worth the time.
  const bool shares = cache.is_sharing || moved > policy.ranges_per_fence || reserved_.limit();
  if (gaps == Gaps::taken && shares) cache.set_sharing(true);
  return is_finished ? Found::finished : Found::busy;
}

// While a stream has pending frees, takes its memory in all other pages. Returns whether it found
// any.
bool Handover::collect_beside_frees(StreamCache& cache, Gaps gaps) {
  cache.heap.empty_stacks();
  if (!epoch_.alive() || (cache.heap.empty() && !cache.has_sealed())) return false;
  if (cache.last_search >= gaps && !cache.pending_frees->has_progressed()) return false;
  cache.last_search = cache.requests == 0 ? std::optional(gaps) : std::nullopt;
  const std::vector<Range> busy = cache.pending_frees->busy_ranges();
  if (cache.pending_frees->are_known_to_be_over()) return false;  // It can all move at once.
  const std::uint64_t ranges_before = ranges_moved;
  for (Heap* heap : {&cache.heap, cache.sealed_heap()}) {
    if (heap != nullptr) ranges_moved += heap->move_beside(busy, gaps, cache.arena.idle);
  }
  return ranges_moved != ranges_before;
}

// Returns whether it is empty then.
bool Handover::unseal_if_finished(SealedHeap& sealed, Arena& arena) {
  if (!sealed.heap.empty() && !sealed.work.is_finished()) return false;
  if (!sealed.heap.empty()) ranges_moved += sealed.heap.move_all_to(arena.idle);
  sealed.work = {};
  return true;
}

// Puts a locked cache's sealed memory back, so that one new fence covers it and the later frees.
void Handover::reopen(StreamCache& cache) noexcept {
  if (cache.has_sealed()) ranges_moved += cache.sealed->heap.move_all_to(cache.heap);
}

// Cuts the block from a heap whose memory is safe on the request's stream, and a run along with it.
std::uintptr_t Handover::cut_block(Request& request, Heap& source, std::size_t tries) {
  const Range range = source.of_class(request.size_class).cut(request.size, request.run(), tries);
  if (range.size > request.size) request.own().put(range.after(request.size));
  request.cache.taken_bytes += range.size;
  return range.start;
}

// Makes the request's stream wait for another's sealed memory, and gives it that. A program's
// stream takes only the `wanted` bytes if whole chunks have those, so that the other keeps the
// rest. False if it is another arena's, since only idle chunks can change theirs.
bool Handover::take_sealed(const Request& request, StreamCache& other, std::size_t wanted) {
  StreamCache& own = request.cache;
  auto& [sealed, work] = *other.sealed;
  if (&other.arena != &own.arena || work.fence() == nullptr) return false;
  ++stream_waits;
  if (own.pending_frees == nullptr || wanted > sealed.chunk_bytes()) {
    // Listing them would take longer than moving them, so it is done only where they are followed.
    std::vector<Range> homes =
        own.pending_frees != nullptr ? sealed.ranges() : std::vector<Range>();
    own.wait_to_take(epoch_, request.stream, work, std::move(homes), request.size);
    ranges_moved += sealed.move_all_to(own.heap);
    return true;
  }
  Pieces pieces;
  for (unsigned each = 0; each < class_count; ++each) {
    for (const Range range : sealed.ranges_with_chunks(each)) {
      if (wanted == 0) break;
      pieces.push_back(
          {&sealed.of_class(each), range.start, addresses_.first_chunks(range, wanted)});
      wanted -= std::min(wanted, pieces.back().part.size);
    }
  }
  request.take(epoch_, pieces, work);
  ranges_moved += pieces.size();
  return true;
}

}  // namespace quarry::detail
