#include "interop/frameworks.hpp"

#include "core/allocator_core.hpp"
#include "core/registry.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

void open_to(Allocator& allocator, Device peer) noexcept {
  if (allocator.device().is_host() || peer.is_host()) return;
  attempt("open memory to another GPU", [&] { allocator.enable_peer_access(peer); });
}

}  // namespace

Context framework_context(Device device) {
  Context context = Context::for_device(device);
  const std::shared_ptr<Allocator> allocator = context.allocator();
  AllocatorCore& core = AllocatorCore::of(*allocator);
  if (core.serves_frameworks) return context;

  const auto lock = lock_for_creation();
  core.add_to_registry();
  for (const auto& other : framework_allocators()) {
    open_to(*allocator, other->device());
    open_to(*other, device);
  }
  core.serves_frameworks = true;
  return context;
}

std::vector<std::shared_ptr<Allocator>> framework_allocators() {
  std::vector<std::shared_ptr<Allocator>> allocators = all_allocators();
  std::erase_if(allocators, [](auto& each) { return !AllocatorCore::of(*each).serves_frameworks; });
  return allocators;
}

}  // namespace quarry::detail
