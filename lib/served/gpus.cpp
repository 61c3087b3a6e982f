#include "served/gpus.hpp"

#include <array>
#include <bit>

#include <quarry/context.hpp>
#include <quarry/error.hpp>

#include "platform/sight.hpp"
#include "process/environment_spec.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "strategies/sanitized.hpp"

namespace quarry::detail::served {
namespace {

constinit std::array<ServedGpu, max_gpus> served_gpus;

/// What the context that was last current on a thread turned out to be.
struct KnownContext {
  unsigned long long id = 0;
  ServedGpu* gpu = nullptr;
};
[[gnu::tls_model("initial-exec")]] thread_local KnownContext last_context;

[[gnu::noinline]] bool start_serving_calls() {
  static constinit std::atomic<bool> has_failed{false};
  CUcontext context = nullptr;
  void* get_current = quarry_preload_link.get_current_context;
  if (has_failed ||
      reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(get_current)(&context) != CUDA_SUCCESS ||
      context == nullptr) {
    return false;
  }
  try {
    require_gpu(0);
    if (Sight::has_hooks()) return true;
    throw Unsupported("the CUDA runtime finds the driver past libquarry-preload");
  } catch (const Error& error) {
    if (!has_failed.exchange(true))
      log(Level::error, "this process is not on Quarry: ", error.what());
    return false;
  }
}

/// Unless the user names an allocator, only the pool serves: no other keeps all that `cudaMalloc`
/// promises. And compute-sanitizer sees most when it sees the program's own calls.
bool is_served(Device device) {
  return !environment_spec().empty() ||
         (device.properties().virtual_memory && !wants_sanitizing(device, Spec("pool")));
}

}  // namespace

ServedGpu& ServedGpu::of(Device device) noexcept { return served_gpus[device.ordinal()]; }

Device ServedGpu::device() const noexcept { return static_cast<int>(this - served_gpus.data()); }

std::shared_ptr<const Binding> ServedGpu::binding() const {
  const Context* context = unlocked_state(device()).standard_context;
  return binding_of(context != nullptr ? *context : standard_context(device()));
}

void ServedGpu::open_to_peers(Allocator& allocator) const {
  std::atomic<std::uint64_t>& opened = AllocatorCore::of(allocator).programs_peers;
  for (std::uint64_t missing = peers & ~opened; missing != 0; missing &= missing - 1) {
    const int peer = std::countr_zero(missing);
    allocator.enable_peer_access(peer);
    opened |= std::uint64_t{1} << peer;
  }
}

// After a failure, the next request for the strategy's memory tries again.
void ServedGpu::add_peer(Device peer) {
  peers |= std::uint64_t{1} << peer.ordinal();
  if (!Epoch::running(device())) return;
  attempt("open memory to another GPU", [&] { open_to_peers(*binding()->allocator); });
}

bool can_serve() { return !forked && (Sight::has_hooks() || start_serving_calls()); }

ServedGpu* gpu_of(CUcontext context) {
  enum class Verdict : std::uint8_t { unknown, served, left_alone };
  static constinit std::array<std::atomic<Verdict>, max_gpus> verdicts{};
  const std::optional<Epoch> epoch = Epoch::of_primary(context);
  if (!epoch) return nullptr;
  std::atomic<Verdict>& verdict = verdicts.at(epoch->ordinal());
  if (verdict == Verdict::unknown) {
    verdict = is_served(epoch->ordinal()) ? Verdict::served : Verdict::left_alone;
  }
  return verdict == Verdict::served ? &ServedGpu::of(epoch->ordinal()) : nullptr;
}

ServedGpu* current_gpu() {
  unsigned long long id = 0;
  if (makes_own_calls || !can_serve() || driver.cuCtxGetId(nullptr, &id) != CUDA_SUCCESS) {
    return nullptr;
  }
  if (id != last_context.id) {
    CUcontext context = nullptr;
    check(driver.cuCtxGetCurrent(&context), "finding the current context");
    last_context = {id, gpu_of(context)};
  }
  return last_context.gpu;
}

// CUDA treats a query of any stream as such a call.
CUresult status_beside_captures(Allocator& allocator) {
  if (Sight::sees_no_capture()) return CUDA_SUCCESS;
  StrategyCalls& strategy = AllocatorCore::of(allocator).strategy;
  if (!strategy.epoch().alive()) return CUDA_SUCCESS;
  const CUresult status = driver.cuStreamQuery(strategy.side_stream());
  return status == CUDA_ERROR_NOT_READY ? CUDA_SUCCESS : status;
}

}  // namespace quarry::detail::served
