#include "pool/handover.hpp"

namespace quarry::detail {

std::uintptr_t Handover::take_safe(Request& request, std::size_t tries) {
  StreamCache& cache = request.cache;
  cache.heap.empty_stacks();
  // Streams that take turns pass all their memory on. A loop then has the same layout each round.
  StreamCache* previous = std::exchange(last_cache_, &cache);
  requests_in_a_row_ = previous == &cache ? requests_in_a_row_ + 1 : 0;
  if (previous != nullptr && previous != &cache && previous->thread == cache.thread &&
      !takes_gaps && !rules_.has_debt()) {
    const std::scoped_lock lock(previous->lock);
    collect(*previous, false);
  }
  const bool shares = is_sharing() && request.size_class == 0;
  if (shares && cache.frees_since_handover >= policy.sharing_batch) collect(cache, true);

  collect_unfenced();
  Heap* best = nullptr;
  std::size_t best_size = FreeSet::all;
  for (Heap* heap : {&cache.heap, cache.fenced.get(), &shared_}) {
    if (heap == nullptr || (best != nullptr && !shares)) continue;
    const std::size_t size = heap->of_class(request.size_class).fit(request.size, tries);
    if (size == 0 || size >= best_size) continue;
    best = heap;
    best_size = size;
  }
  if (best == &cache.heap) return request.own().cut(request.size, request.size, tries).start;
  return best != nullptr ? cut_block(request, *best, tries) : 0;
}

template <class Visit>
std::uintptr_t Handover::visit_others(const Request& request, Threads threads, const Visit& visit) {
  auto next = caches_.queue().begin();
  for (std::size_t left = caches_.queue().size(); left != 0; --left) {
    const auto cache = next++;
    const bool is_own = cache->thread == ThreadSlot::mine() || cache->has_ended();
    if (&*cache == &request.cache || threads == (is_own ? Threads::others : Threads::own)) continue;
    if (cache->is_frameworks()) continue;
    const std::scoped_lock lock(cache->lock);
    const std::optional<std::uintptr_t> result = visit(*cache);
    caches_.requeue(cache);
    if (result) return *result;
  }
  return 0;
}

std::uintptr_t Handover::take_finished(Request& request, Threads threads) {
  std::size_t busy = 0;
  return visit_others(request, threads, [&](StreamCache& cache) -> std::optional<std::uintptr_t> {
    const Found found = collect(cache, takes_gaps && request.size_class == 0);
    if (found == Found::nothing) return std::nullopt;
    const std::uintptr_t start = cut_block(request, shared_);
    if (found == Found::busy) ++busy;
    return start != 0 || busy == policy.busy_streams ? std::optional(start) : std::nullopt;
  });
}

std::uintptr_t Handover::take_one_range(Request& request, Threads threads, Waiting waiting) {
  const auto fits = [&](Heap& heap) {
    return heap.of_class(request.size_class).fit(request.size, policy.fit_search) != 0;
  };
  return visit_others(request, threads, [&](StreamCache& cache) -> std::optional<std::uintptr_t> {
    caches_.report(cache);
    if (cache.thread != ThreadSlot::mine()) rules_.note_other_thread();
    const bool is_fenced = cache.has_fenced() && fits(*cache.fenced);
    if (!is_fenced && !fits(cache.heap)) return std::nullopt;
    ++fences;
    const std::shared_ptr<const Fence> fence = is_fenced ? cache.fenced_by : cache.fence(epoch_);
    if (fence == nullptr) return std::nullopt;
    Heap& source = is_fenced ? *cache.fenced : cache.heap;
    if (fence->passed()) return cut_block(request, source);
    if (waiting == Waiting::never) return std::nullopt;
    wait_for(request, *fence);
    // Any more than the block would make whoever needs it next wait for this stream as well.
    return source.of_class(request.size_class)
        .cut(request.size, request.size, policy.fit_search)
        .start;
  });
}

bool Handover::gather_next_stream(Request& request, Waiting waiting) {
  const bool may_wait = waiting == Waiting::allowed;
  const auto gather_from = [&](StreamCache& cache) -> std::optional<std::uintptr_t> {
    // A new fence covers the later frees too.
    if (may_wait && cache.has_fenced()) ranges_moved += cache.fenced->move_all_to(cache.heap);
    const Found found = collect(cache, false);
    if (found == Found::finished) return 1;
    if (found == Found::nothing || !may_wait) return std::nullopt;
    wait_for(request, *cache.fenced_by);
    ranges_moved += cache.fenced->move_useful_to(request.cache.heap, request.size);
    return 1;
  };
  return visit_others(request, Threads::all, gather_from) != 0;
}

void Handover::gather(Request& request) {
  for (Heap* source : {request.cache.fenced.get(), &shared_}) {
    if (source != nullptr) ranges_moved += source->move_useful_to(request.cache.heap, request.size);
  }
}

void Handover::gather_at(Request& request, std::uintptr_t address) {
  request.cache.heap.empty_stacks();
  const unsigned size_class = addresses_.class_at(address - 1);
  FreeSet& own = request.cache.heap.of_class(size_class);
  for (Heap* source : {&shared_, request.cache.fenced.get(), &shared_}) {
    if (source == nullptr) continue;
    const std::uintptr_t end = address + own.size_starting_at(address);
    const Range next{end, source->of_class(size_class).size_starting_at(end)};
    if (next.empty()) continue;
    source->of_class(size_class).carve(end, next);
    own.put(next);
  }
}

std::uintptr_t Handover::take_converted(Request& request) {
  for (Heap* source : {&request.cache.heap, request.cache.fenced.get(), &shared_}) {
    if (source == nullptr) continue;
    source->convert_chunks(request.size_class, request.size);
    FreeSet& ranges = source->of_class(request.size_class);
    if (const auto start = ranges.cut(request.size, request.size).start) return start;
  }
  return 0;
}

Heap& Handover::unfenced() noexcept {
  collect_unfenced();
  unfenced_work_ = PendingWork(epoch_);
  return unfenced_;
}

void Handover::collect_unfenced() noexcept {
  if (!unfenced_.empty() && unfenced_work_.is_finished()) unfenced_.move_all_to(shared_);
}

void Handover::merge_all(Request& request, Waiting waiting) {
  const bool may_wait = waiting == Waiting::allowed;
  StreamCache& own = request.cache;
  collect_unfenced();
  for (StreamCache& cache : caches_.queue()) {
    if (&cache == &own || cache.is_frameworks()) continue;
    const std::scoped_lock lock(cache.lock);
    cache.heap.empty_stacks();
    if (cache.has_fenced() && (may_wait || cache.fenced_by->passed())) {
      ranges_moved += cache.fenced->move_all_to(may_wait ? cache.heap : shared_);
    }
    if (cache.heap.empty()) continue;
    ++fences;
    const std::shared_ptr<const Fence> fence = cache.fence(epoch_);
    if (fence == nullptr) continue;
    const bool is_busy = !fence->passed();
    if (is_busy && !may_wait) continue;
    if (is_busy) wait_for(request, *fence);
    ranges_moved += cache.heap.move_all_to(is_busy ? own.heap : shared_);
  }

  own.heap.empty_stacks();
  if (own.has_fenced()) ranges_moved += own.fenced->move_all_to(own.heap);
  if (own.heap.empty()) return;
  // Idle memory that joins a busy stream's is lost to the others, so that is left to a shortage.
  if (own.pending_work(epoch_).is_finished()) {
    ranges_moved += own.heap.move_all_to(shared_);
  } else if (may_wait) {
    ranges_moved += shared_.move_all_to(own.heap);
  }
}

void Handover::await_the_rest(Request& request, Waiting waiting) {
  for (StreamCache& cache : caches_.queue()) {
    const bool is_own = &cache == &request.cache;
    // Its own memory is taken only to join the idle memory, which it has done in these two cases.
    if (is_own && (waiting == Waiting::allowed || request.has_waited)) continue;
    std::unique_lock lock(cache.lock, std::defer_lock);
    if (!is_own) lock.lock();
    cache.heap.empty_stacks();
    if (cache.has_fenced()) cache.fenced->move_all_to(cache.heap);
    if (!cache.heap.empty()) ranges_moved += cache.heap.move_all_to(unfenced());
    cache.taken_bytes = 0;
  }
  if (!unfenced_.empty()) request.awaited = unfenced_work_;
}

void Handover::sweep() {
  auto& queue = caches_.queue();
  for (std::size_t step = 0; step < policy.swept_streams && queue.size() > policy.swept_streams;
       ++step) {
    StreamCache& cache = queue.front();
    if (cache.state != nullptr && !cache.has_ended()) {
      queue.splice(queue.end(), queue, queue.begin());
      continue;
    }
    const std::scoped_lock lock(cache.lock);
    caches_.report(cache);
    if (!cache.was_used || cache.has_ended()) collect(cache, true);
    caches_.requeue(queue.begin());
  }
}

std::vector<PendingWork> Handover::fence_all() {
  std::vector<PendingWork> pending;
  for (StreamCache& cache : caches_.queue()) {
    const std::scoped_lock lock(cache.lock);
    if (cache.has_fenced()) cache.fenced->move_all_to(cache.heap);
    if (collect(cache, true) == Found::busy) pending.emplace_back(epoch_, cache.fenced_by);
    if (!cache.heap.empty()) cache.heap.move_all_to(unfenced());
  }
  list_unfenced_work(pending);
  return pending;
}

void Handover::list_unfenced_work(std::vector<PendingWork>& pending) {
  collect_unfenced();
  if (!unfenced_.empty()) pending.push_back(unfenced_work_);
}

void Handover::collect_all() {
  collect_unfenced();
  auto next = caches_.queue().begin();
  for (std::size_t left = caches_.queue().size(); left != 0; --left) {
    const auto cache = next++;
    if (cache->has_fenced() && cache->fenced_by->passed()) cache->fenced->move_all_to(shared_);
    const std::scoped_lock cache_lock(cache->lock);
    if (cache->state != nullptr && !cache->has_ended()) {
      cache->event = nullptr;  // It is only a spare for the next fence.
      continue;
    }
    caches_.report(*cache);
    cache->was_used = false;  // If it is empty, it is retired, and its event with it.
    caches_.requeue(cache);
  }
}

// Moves a locked cache's finished memory into the shared heap: all of it, or without the gaps a
// batch of the ranges that may hold a chunk. Busy memory goes into `fenced`, where later frees
// cannot join it, so even a stream that is never idle gives it up in the end.
Handover::Found Handover::collect(StreamCache& cache, bool with_gaps) {
  caches_.report(cache);
  cache.heap.empty_stacks();
  with_gaps = with_gaps || cache.has_ended();
  const auto count = [&](std::size_t moved) {
    ++fences;
    ranges_moved += moved;
    if (!is_sharing()) rules_.note_handover(moved);
  };
  const bool had_fenced = cache.has_fenced();
  if (had_fenced) {
    const bool has_passed = cache.fenced_by->passed();
    count(has_passed ? cache.fenced->move_all_to(shared_) : 0);
    if (!has_passed) return Found::busy;
  }
  cache.fenced_by = nullptr;
  const bool has_more = with_gaps ? !cache.heap.empty() : cache.heap.has_more_than_gaps();
  std::shared_ptr<const Fence> fence = has_more ? cache.fence(epoch_) : nullptr;
  if (fence == nullptr) return had_fenced ? Found::finished : Found::nothing;

  const bool has_passed = fence->passed();
  if (!has_passed) {
    if (cache.fenced == nullptr) cache.fenced = std::make_unique<Heap>(addresses_, store_);
    cache.fenced_by = std::move(fence);
  }
  Heap& target = has_passed ? shared_ : *cache.fenced;
  count(with_gaps ? cache.heap.move_all_to(target) : cache.heap.move_without_gaps(target));
  cache.taken_bytes = 0;
  cache.frees_since_handover = 0;
  return has_passed ? Found::finished : Found::busy;
}

// Cuts the block from a heap whose memory is safe on the request's stream, and a run along with it.
std::uintptr_t Handover::cut_block(Request& request, Heap& source, std::size_t tries) const {
  const std::size_t most = is_sharing() && request.size_class == 0 ? request.size : request.run();
  const Range range = source.of_class(request.size_class).cut(request.size, most, tries);
  if (range.size > request.size) request.own().put(range.after(request.size));
  request.cache.taken_bytes += range.size;
  return range.start;
}

void Handover::wait_for(const Request& request, const Fence& fence) {
  ++stream_waits;
  fence.hold_back(epoch_, request.stream);
  request.cache.note_use(epoch_, request.stream);
}

}  // namespace quarry::detail
