#include <quarry/allocator.hpp>

#include "core/supervisor.hpp"

namespace quarry {

Allocator::Allocator(Device device, Accounting accounting)
    : supervisor_(std::make_unique<detail::Supervisor>(*this, device,
                                                       accounting == Accounting::per_block)) {}

Allocator::~Allocator() = default;

void* Allocator::allocate(std::size_t bytes, StreamRef stream, std::size_t alignment) {
  return supervisor_->allocate(bytes, stream, alignment);
}

void Allocator::deallocate(void* pointer, std::size_t bytes, StreamRef stream,
                           std::size_t /*alignment*/) noexcept {
  supervisor_->deallocate(pointer, bytes, stream);
}

void Allocator::use_on(void* pointer, const Stream& stream) {
  supervisor_->use_on(pointer, stream);
}

void Allocator::trim() { supervisor_->trim(); }

void Allocator::enable_peer_access(Device peer) { supervisor_->enable_peer_access(peer); }

Stats Allocator::stats() const { return supervisor_->stats(); }

Device Allocator::device() const noexcept { return supervisor_->device(); }

const std::string& Allocator::spec() const noexcept { return supervisor_->spec(); }

std::optional<std::size_t> Allocator::limit() const noexcept {
  return supervisor_->budget().limit();
}

void Allocator::set_limit(std::optional<std::size_t> bytes) noexcept {
  supervisor_->budget().set_limit(bytes);
}

void Allocator::set_out_of_memory_handler(OutOfMemoryHandler handler) {
  supervisor_->set_out_of_memory_handler(std::move(handler));
}

void Allocator::set_misuse_handler(MisuseHandler handler) {
  supervisor_->set_misuse_handler(std::move(handler));
}

bool Allocator::try_reserve(std::size_t bytes) noexcept {
  return supervisor_->budget().obtain(bytes, [] { return true; });
}

void Allocator::unreserve(std::size_t bytes) noexcept { supervisor_->budget().unreserve(bytes); }

void Allocator::do_enable_peer_access(Device peer) {
  const DeviceGuard guard(peer);
  const CUresult status = detail::driver.cuCtxEnablePeerAccess(supervisor_->epoch().context(), 0);
  if (status != CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
    detail::check(status, "enabling peer access");
}

}  // namespace quarry
