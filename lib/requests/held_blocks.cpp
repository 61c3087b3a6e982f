#include "requests/held_blocks.hpp"

#include <algorithm>
#include <cassert>
#include <mutex>

#include "platform/capture.hpp"
#include "support/log.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// What an allocator shares with its holds.
struct HeldLists {
  /// Counts a block that comes in, if `sign` is 1, or one that goes out, if it is -1.
  void count(const DeferredBlock& block, std::ptrdiff_t sign) noexcept {
    assert(mutex.is_held());
    blocks += sign;
    const std::size_t change = sign * block.record.underlying.bytes;
    const auto has = [&](Hold::Kind kind) {
      return std::ranges::any_of(block.holds, [&](const auto& hold) { return hold->kind == kind; });
    };
    if (has(Hold::Kind::graphs)) bytes_of_graphs += change;
    if (has(Hold::Kind::processes)) bytes_of_processes += change;
  }

  /// CUDA's thread takes it when a graph ends, so no CUDA call may be made under it.
  Mutex mutex;
  std::map<std::uint64_t, std::shared_ptr<Hold>> captures;
  std::list<DeferredBlock> released;  ///< No hold keeps them, though some may have one that lasts.
  std::size_t blocks = 0;             ///< With those that holds keep.
  std::size_t bytes_of_graphs = 0;
  std::size_t bytes_of_processes = 0;
};

namespace {

/// Null if all the block's holds have ended.
Hold* lasting_hold(const DeferredBlock& block) noexcept {
  const auto found = std::ranges::find(block.holds, false, &Hold::has_ended);
  return found != block.holds.end() ? found->get() : nullptr;
}

}  // namespace

void Hold::end(Fences last_users) noexcept {
  assert(!has_ended_);
  const std::shared_ptr<HeldLists> lists = std::move(lists_);
  const std::scoped_lock lock(lists->mutex);
  if (!last_users.empty()) {
    assert(blocks_.size() == 1 && blocks_.front().fences.empty());
    blocks_.front().fences = std::move(last_users);
  }
  has_ended_ = true;
  reusable_.clear();
  lists->captures.erase(capture_id);
  lists->released.splice(lists->released.end(), blocks_);
  a_hold_has_ended = true;
}

HeldBlocks::HeldBlocks(Allocator& allocator)
    : allocator_(allocator), lists_(std::make_shared<HeldLists>()) {}

std::shared_ptr<Hold> HeldBlocks::make_hold(Hold::Kind kind) const {
  return std::make_shared<Hold>(lists_, kind, 0);
}

std::shared_ptr<Hold> HeldBlocks::capture_on(CUstream stream) {
  const std::uint64_t id = capture_info(stream).id;
  auto& captures = lists_->captures;
  if (const std::scoped_lock lock(lists_->mutex); captures.contains(id)) return captures[id];

  auto capture = std::make_shared<Hold>(lists_, Hold::Kind::graphs, id);
  retain_in_capture(stream, std::shared_ptr<void>(nullptr, [capture](void*) { capture->end(); }));
  const std::scoped_lock lock(lists_->mutex);
  // Another thread of the same capture may have come first, or have given the capture up.
  return capture->has_ended() ? capture : captures.try_emplace(id, capture).first->second;
}

std::shared_ptr<PooledCapture> HeldBlocks::join(Hold& capture,
                                                std::shared_ptr<PooledCapture> entry) noexcept {
  const std::scoped_lock lock(lists_->mutex);
  if (capture.pooled_ == nullptr) capture.pooled_ = std::move(entry);
  return capture.pooled_;
}

std::shared_ptr<PooledCapture> HeldBlocks::pooled(std::uint64_t capture_id) const noexcept {
  const std::scoped_lock lock(lists_->mutex);
  const auto found = lists_->captures.find(capture_id);
  return found != lists_->captures.end() ? found->second->pooled_ : nullptr;
}

void HeldBlocks::add(DeferredBlock& block, const StreamState* reusable_on) {
  const std::scoped_lock lock(lists_->mutex);
  Hold* hold = lasting_hold(block);
  std::list<DeferredBlock>& list = hold != nullptr ? hold->blocks_ : lists_->released;
  const auto added = list.insert(list.end(), std::move(block));
  lists_->count(*added, 1);
  owner_ = allocator_.weak_from_this().lock();
  if (hold == nullptr) {
    a_hold_has_ended = true;
  } else if (reusable_on != nullptr) {
    assert(hold == added->record.capture.get());
    const std::pair key(added->record.zone.mark(reusable_on->key()),
                        added->record.underlying.bytes);
    attempt("keep a temporary for reuse", [&] { hold->reusable_.emplace(key, added); });
  }
}

std::optional<BlockRecord> HeldBlocks::reuse(Hold& capture, const StreamState& stream,
                                             std::size_t bytes, std::size_t alignment) {
  const std::scoped_lock lock(lists_->mutex);
  const std::uint64_t key = current_zone().mark(stream.key());
  const std::size_t padded = bytes + alignment - default_alignment;
  auto best = capture.reusable_.lower_bound({key, bytes});
  if (best != capture.reusable_.end() &&
      address_of(best->second->record.underlying.pointer) % alignment != 0) {
    best = capture.reusable_.lower_bound({key, padded});
  }
  if (best == capture.reusable_.end() || best->first > std::pair(key, 2 * padded)) {
    return std::nullopt;
  }
  lists_->count(*best->second, -1);
  BlockRecord record = std::move(best->second->record);
  capture.blocks_.erase(best->second);
  capture.reusable_.erase(best);
  return record;
}

bool HeldBlocks::has_released_blocks() const noexcept {
  const std::scoped_lock lock(lists_->mutex);
  return !lists_->released.empty();
}

std::list<DeferredBlock> HeldBlocks::take_ended() noexcept {
  const std::scoped_lock lock(lists_->mutex);
  std::list<DeferredBlock> ended;
  for (auto& released = lists_->released; !released.empty();) {
    Hold* hold = lasting_hold(released.front());
    if (hold == nullptr) lists_->count(released.front(), -1);
    std::list<DeferredBlock>& next = hold != nullptr ? hold->blocks_ : ended;
    next.splice(next.end(), released, released.begin());
  }
  return ended;
}

std::shared_ptr<Allocator> HeldBlocks::put_back(std::list<DeferredBlock>& blocks) noexcept {
  const std::scoped_lock lock(lists_->mutex);
  for (const DeferredBlock& block : blocks) lists_->count(block, 1);
  // Another thread may have found no block here meanwhile, and have let go of the allocator.
  if (!blocks.empty()) owner_ = allocator_.weak_from_this().lock();
  lists_->released.splice(lists_->released.end(), blocks);
  return lists_->blocks == 0 ? std::move(owner_) : nullptr;
}

std::size_t HeldBlocks::bytes(Hold::Kind kind) const noexcept {
  const std::scoped_lock lock(lists_->mutex);
  return kind == Hold::Kind::graphs ? lists_->bytes_of_graphs : lists_->bytes_of_processes;
}

}  // namespace quarry::detail
