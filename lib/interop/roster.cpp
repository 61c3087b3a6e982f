#include "interop/roster.hpp"

#include <algorithm>

#include "support/log.hpp"

namespace quarry::detail {
namespace {

void open_to(Allocator& allocator, Device peer) noexcept {
  if (allocator.device().is_host() || peer.is_host()) return;
  attempt("open memory to another GPU", [&] { allocator.enable_peer_access(peer); });
}

}  // namespace

Context Roster::enter(Device device) {
  Context context = Context::for_device(device);
  const std::shared_ptr<Allocator> allocator = context.allocator();
  const auto is_this_one = [&](const std::weak_ptr<Allocator>& other) {
    return !other.owner_before(allocator) && !allocator.owner_before(other);
  };
  const std::scoped_lock lock(mutex_);
  if (std::ranges::any_of(listed_, is_this_one)) return context;

  std::erase_if(listed_, [](const auto& other) { return other.expired(); });
  for (const auto& listed : listed_) {
    if (const auto other = listed.lock()) {
      open_to(*allocator, other->device());
      open_to(*other, device);
    }
  }
  listed_.push_back(allocator);
  return context;
}

std::vector<std::shared_ptr<Allocator>> Roster::allocators() {
  std::vector<std::shared_ptr<Allocator>> alive;
  const std::scoped_lock lock(mutex_);
  for (const auto& listed : listed_) {
    if (auto allocator = listed.lock()) alive.push_back(std::move(allocator));
  }
  return alive;
}

}  // namespace quarry::detail
