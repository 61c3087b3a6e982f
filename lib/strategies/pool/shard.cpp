#include "strategies/pool/shard.hpp"

#include "support/log.hpp"

namespace quarry::detail {

void Shard::record_bare(const Epoch& epoch, CUstream stream) noexcept {
  if (epoch.is_host()) return;
  last_free_failed_ = !attempt("mark a free", [&] {
    // Moving a fence that parked memory waits on could keep a busy stream's memory out of reach.
    if (last_free_ == nullptr || last_free_is_lent_) last_free_ = std::make_shared<Fence>(epoch);
    last_free_is_lent_ = false;
    last_free_->record(stream);
  });
}

std::shared_ptr<const Fence> Shard::fence() noexcept {
  std::shared_ptr<const Fence> fence;
  if (state != nullptr) {
    attempt("fence a stream", [&] { fence = state->fence(); });
  } else if (!last_free_failed_) {
    fence = last_free_ != nullptr ? last_free_ : Fence::none();
    last_free_is_lent_ = true;
  }
  return fence;
}

void Shard::reset() noexcept {
  key = no_stream;
  operations = operations_when_visited = operations_when_robbed = grievance = 0;
  state.reset();
  parked_fence.reset();
  robbed_at = {};
  last_free_.reset();
  last_free_failed_ = false;
}

}  // namespace quarry::detail
