#include "pool/stream_cache.hpp"

#include "support/log.hpp"

namespace quarry::detail {

void StreamCache::note_use(const Epoch& epoch, CUstream stream) noexcept {
  if (records_each_free() && !epoch.is_host())
    has_unmarked_free = !attempt("mark a free", [&] { unshared_event(epoch)->record(stream); });
  fence_if_needed(epoch);
}

void StreamCache::wait_to_take(const Epoch& epoch, CUstream stream, const PendingWork& work,
                               std::vector<Range> homes, std::size_t needed_bytes) {
  work.fence()->hold_back(epoch, stream);
  note_use(epoch, stream);
  if (pending_frees == nullptr) return;
  if (auto fence = new_fence(epoch))
    return pending_frees->add_taken(std::move(homes), needed_bytes, work, std::move(fence));
  for (const Range range : homes) pending_frees->add(range);
}

void StreamCache::note_move(const Epoch& epoch, Range homes, const PendingWork& last_use) noexcept {
  if (pending_frees == nullptr) return;
  // A new fence would come behind the stream's later work too.
  const auto add_fenced = [&] { pending_frees->add_fenced(homes); };
  if (last_use.fence() != nullptr && attempt("follow moved chunks", add_fenced)) return;
  pending_frees->add(homes);
  fence_if_needed(epoch);
}

void StreamCache::fence_if_needed(const Epoch& epoch) noexcept {
  if (pending_frees == nullptr || pending_frees->try_to_delay()) return;
  fence_pending_frees(new_fence(epoch));
  fenced_frees.store(fenced_frees.load(std::memory_order_relaxed) + 1, std::memory_order_relaxed);
}

PendingWork StreamCache::pending_work(const Epoch& epoch) noexcept {
  if (pending_frees == nullptr) return PendingWork(epoch, new_fence(epoch));
  if (pending_frees->has_unfenced())
    fence_pending_frees(frees_are_over() ? Fence::none() : new_fence(epoch));
  if (!pending_frees->has_unfenced()) return PendingWork(epoch, pending_frees->last_fence());
  if (!pending_frees->device_work) pending_frees->device_work.emplace(epoch);
  return *pending_frees->device_work;
}

bool StreamCache::is_busy(Range homes, const Epoch& epoch) noexcept {
  if (const Access access = epoch.access(); access != Access::usable)
    return access == Access::not_now;
  if (pending_frees->has_unfenced_in(homes)) std::ignore = pending_work(epoch);
  bool is_busy = true;
  attempt("look at a stream's frees", [&] { is_busy = pending_frees->is_busy(homes); });
  return is_busy;
}

// The event to record next. One that memory is waiting for must stay where it is.
const std::shared_ptr<Fence>& StreamCache::unshared_event(const Epoch& epoch) {
  if (event.use_count() == 1) return event;
  std::shared_ptr<Fence> spare = pending_frees != nullptr ? pending_frees->take_spare() : nullptr;
  return event = spare != nullptr ? std::move(spare) : std::make_shared<Fence>(epoch);
}

// Behind all the stream's frees so far. Null if none can be had now.
std::shared_ptr<const Fence> StreamCache::new_fence(const Epoch& epoch) noexcept {
  if (!has_fences() || !epoch.alive() || has_unmarked_free) return nullptr;
  if (records_each_free() || epoch.is_host()) return event != nullptr ? event : Fence::none();
  std::shared_ptr<const Fence> fence;
  attempt("fence a stream", [&] { fence = state->fence(unshared_event(epoch)); });
  return fence;
}

// False if only a fence could tell.
bool StreamCache::frees_are_over() const noexcept {
  const std::optional<PendingWork>& work = pending_frees->device_work;
  return (work && work->is_finished()) || (state != nullptr && state->is_known_to_be_idle());
}

void StreamCache::fence_pending_frees(std::shared_ptr<const Fence> fence) const noexcept {
  if (fence != nullptr)
    attempt("fence a stream's frees", [&] { pending_frees->set_fence(std::move(fence)); });
}

}  // namespace quarry::detail
