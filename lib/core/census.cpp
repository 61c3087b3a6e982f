#include "core/census.hpp"

#include <mutex>

#include "support/immortal.hpp"

namespace quarry::detail {
namespace {

struct Roll {
  std::mutex mutex;
  std::vector<std::weak_ptr<Allocator>> allocators;
};

}  // namespace

void enrol(std::weak_ptr<Allocator> allocator) {
  auto& roll = immortal<Roll>();
  const std::scoped_lock lock(roll.mutex);
  std::erase_if(roll.allocators, [](const auto& each) { return each.expired(); });
  roll.allocators.push_back(std::move(allocator));
}

std::vector<std::shared_ptr<Allocator>> census() {
  auto& roll = immortal<Roll>();
  std::vector<std::shared_ptr<Allocator>> alive;
  const std::scoped_lock lock(roll.mutex);
  alive.reserve(roll.allocators.size());
  for (const auto& each : roll.allocators) {
    if (auto allocator = each.lock()) alive.push_back(std::move(allocator));
  }
  return alive;
}

}  // namespace quarry::detail
