#include <quarry/allocator.hpp>
#include <quarry/error.hpp>

#include "core/allocator_core.hpp"

namespace quarry {

Allocator::Allocator(Device device, Accounting accounting)
    : core_(std::make_unique<detail::AllocatorCore>(*this, device,
                                                    accounting == Accounting::per_block)) {}

Allocator::~Allocator() = default;

void* Allocator::allocate(std::size_t bytes, StreamRef stream, std::size_t alignment) {
  return core_->requests.allocate(bytes, stream, alignment);
}

void Allocator::deallocate(void* pointer, std::size_t bytes, StreamRef stream,
                           std::size_t /*alignment*/) noexcept {
  core_->requests.deallocate(pointer, bytes, stream);
}

void Allocator::use_on(void* pointer, const Stream& stream) {
  core_->requests.use_on(pointer, stream);
}

void Allocator::trim() {
  if (!core_->strategy.can_trim()) core_->strategy.epoch().require("allocator");
  detail::DeferredFrees::collect_everywhere();
  core_->deferred_frees.collect(true);
  core_->strategy.trim();
}

void Allocator::enable_peer_access(Device peer) { core_->strategy.enable_peer_access(peer); }

Stats Allocator::stats() const {
  if (!device().is_host()) detail::require_no_fork();
  Stats stats = core_->live.stats();
  stats.reserved_bytes = core_->budget.reserved();
  stats.peak_reserved_bytes = std::max(core_->budget.peak(), stats.reserved_bytes);
  do_complete_stats(stats);
  return stats;
}

Device Allocator::device() const noexcept { return core_->strategy.device(); }

const std::string& Allocator::spec() const noexcept { return core_->spec; }

std::optional<std::size_t> Allocator::limit() const noexcept { return core_->budget.limit(); }

void Allocator::set_limit(std::optional<std::size_t> bytes) noexcept {
  core_->budget.set_limit(bytes);
}

void Allocator::set_out_of_memory_handler(OutOfMemoryHandler handler) {
  core_->recovery.set_handler(std::move(handler));
}

void Allocator::set_misuse_handler(MisuseHandler handler) {
  auto& checker = core_->debug.checker;
  if (!checker) throw InvalidArgument("a misuse handler needs the option check, unlike " + spec());
  checker->set_handler(std::move(handler));
}

bool Allocator::try_reserve(std::size_t bytes) noexcept {
  return core_->budget.obtain(bytes, [] { return true; });
}

void Allocator::unreserve(std::size_t bytes) noexcept { core_->budget.unreserve(bytes); }

void Allocator::do_enable_peer_access(Device peer) {
  const DeviceGuard guard(peer);
  const CUresult status =
      detail::driver.cuCtxEnablePeerAccess(core_->strategy.epoch().context(), 0);
  if (status != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED) {
    detail::check(status, "enabling peer access");
  }
}

detail::BuiltinAllocator::BuiltinAllocator(Device device, Accounting accounting,
                                           const StrategyTraits& traits)
    : Allocator(device, accounting),
      epoch_(AllocatorCore::of(*this).strategy.epoch()),
      budget_(AllocatorCore::of(*this).budget) {
  AllocatorCore::of(*this).strategy.set_traits(traits);
}

}  // namespace quarry
