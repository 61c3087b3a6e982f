#include "served/table.hpp"

#include <new>

#include <quarry/error.hpp>

#include "platform/sight.hpp"
#include "served/shortage.hpp"
#include "support/log.hpp"

namespace quarry::detail::served {
namespace {

constinit ServedCalls served_calls;

[[gnu::constructor]] void take_hooked_calls() {
  if (&quarry_preload_link == nullptr) return;
  serve_events(served_calls);
  serve_ipc(served_calls);
  serve_lifetimes(served_calls);
  serve_plain_blocks(served_calls);
  serve_pointers(served_calls);
  serve_stream_ordered(served_calls);
  served_calls.make_room = make_room;
  Sight::own_calls = &served_calls;
  const ServedCalls* none = nullptr;
  quarry_preload_link.served.compare_exchange_strong(none, &served_calls);
}

}  // namespace

CUresult status_for(const std::exception& error) noexcept {
  if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
    log(Level::warn, error.what());
    return CUDA_ERROR_OUT_OF_MEMORY;
  }
  // The driver and the runtime number their errors alike.
  if (const auto* of_cuda = dynamic_cast<const CudaError*>(&error)) {
    return static_cast<CUresult>(of_cuda->code());
  }
  // Such as a misspelt option, which the error's number would not show.
  log(Level::error, error.what());
  return CUDA_ERROR_INVALID_VALUE;
}

}  // namespace quarry::detail::served
