#include "platform/stream_state.hpp"

#include <atomic>
#include <cassert>

#include "platform/capture.hpp"
#include "platform/host_functions.hpp"
#include "platform/sight.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

// Keys start at 2^63, above every key of a bare stream: a CUDA stream ID or a host address.
std::atomic<std::uint64_t> next_key{std::uint64_t{1} << 63U};

}  // namespace

StreamState::StreamState(Device device, const Epoch& epoch, CUstream handle,
                         std::optional<FrameworkStream> framework) noexcept
    : key_(framework ? framework->key : next_key++),
      epoch_(epoch),
      device_(device),
      framework_(framework),
      handle_(handle),
      ended_(framework && !framework->outlives_its_blocks) {
  if (!device.is_host() && handle != CU_STREAM_LEGACY && !ended_) ordinary_epoch_id_ = epoch.id();
}

Stream StreamState::open(Device device, const Epoch& epoch, CUstream handle, bool owned,
                         std::optional<FrameworkStream> framework) {
  const auto destroy = [epoch, handle, owned] {
    if (!owned || epoch.is_host() || !epoch.alive()) return;
    if (Sight::before_own_stream_ends != nullptr) Sight::before_own_stream_ends(handle);
    driver.cuStreamDestroy(handle);
  };
  Rollback rollback(destroy);
  auto state = std::make_shared<StreamState>(device, epoch, handle, framework);
  rollback.commit();

  // Copies of the `Stream` share a second reference count, since pools keep the state for longer.
  std::shared_ptr<StreamState> streams(state.get(), [state, owned, destroy](StreamState*) mutable {
    const std::shared_ptr<StreamState> ending = std::move(state);
    // The owner of a borrowed stream may destroy it as soon as this returns.
    if (!owned) return ending->end();
    outside_host_function(ending->epoch_, [ending, destroy] {
      ending->end();
      destroy();
    });
  });
  state->streams_ = streams;
  return {device, handle, std::move(streams)};
}

Stream StreamState::create(Device device, unsigned flags) {
  const Epoch epoch = Epoch::current(device);
  const ContextGuard guard(epoch);
  CUstream handle = nullptr;
  if (!device.is_host()) check(driver.cuStreamCreate(&handle, flags), "creating a stream");
  return open(device, epoch, handle, true);
}

Stream StreamState::share() const { return {device_, handle_, streams_.lock()}; }

std::shared_ptr<const Fence> StreamState::fence(std::shared_ptr<Fence> spare) {
  if (device_.is_host()) return Fence::none();
  const std::scoped_lock lock(mutex_);
  return ended_ ? last_fence_ : record(std::move(spare));
}

std::shared_ptr<const Fence> StreamState::record(std::shared_ptr<Fence> fence) {
  const Epoch now = epoch();
  assert(mutex_.is_held());
  switch (now.access()) {
    case Access::ended:
      return Fence::none();
    case Access::not_now:
      return nullptr;
    case Access::usable:
      break;
  }
  const std::uint64_t captures = Sight::captures_begun;
  const bool was_calm = Sight::sees_no_capture();
  if (!was_calm && mode_of(now, handle_) != StreamMode::running) return nullptr;
  if (fence == nullptr) fence = std::make_shared<Fence>(now);
  fence->record(handle_);
  if (was_calm && Sight::captures_begun == captures) return fence;
  // The stream's own thread may just have begun a capture. The event then went into the graph,
  // which is harmless as long as nobody queries it before that capture has ended.
  if (mode_of(now, handle_) != StreamMode::running || fence->was_captured()) return nullptr;
  return fence;
}

bool StreamState::is_known_to_be_idle() noexcept {
  const std::scoped_lock lock(mutex_);
  const WithoutCaptures is_safe;
  return is_safe && !ended_ && epoch_.alive() && driver.cuStreamQuery(handle_) == CUDA_SUCCESS;
}

void StreamState::mark_as_programs() {
  unsigned flags = 0;
  check(driver.cuStreamGetFlags(handle_, &flags), "querying a stream");
  using enum OrderedStream::Kind;
  programs_ = {.id = bare_stream_key(epoch_, handle_),
               .kind = (flags & CU_STREAM_NON_BLOCKING) != 0 ? non_blocking : blocking};
}

void StreamState::end() noexcept {
  if (device_.is_host() || forked) return;
  const std::scoped_lock lock(mutex_);
  // A framework's may be gone by now, and its blocks need no fence.
  if (std::exchange(ended_, true) || framework_ || epoch_.is_in_host_function()) return;
  attempt("mark the end of a stream", [&] { last_fence_ = record(nullptr); });
}

std::uint64_t bare_stream_key(const Epoch& epoch, CUstream stream) {
  if (epoch.is_host()) return reinterpret_cast<std::uintptr_t>(stream);
  const ContextGuard guard(epoch, stream);
  unsigned long long id = 0;
  check(driver.cuStreamGetId(stream, &id), "identifying a stream");
  return id;
}

}  // namespace quarry::detail
