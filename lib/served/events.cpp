// Follows the events by which a program orders its streams. Each call then goes on to the driver.

#include <optional>

#include "platform/stream_order.hpp"
#include "platform/stream_state.hpp"
#include "served/streams.hpp"
#include "served/table.hpp"
#include "support/log.hpp"

namespace quarry::detail::served {
namespace {

/// As `OrderedStream::id`. Empty if the stream takes no work now, as during a capture.
std::optional<std::uint64_t> id_of(CUstream handle) {
  if (!Sight::sees_no_capture() && !is_running(handle)) return std::nullopt;
  if (handle == CU_STREAM_LEGACY) {
    const ServedGpu* gpu = current_gpu();
    if (gpu == nullptr) return std::nullopt;
    return legacy_stream_key(gpu->device());
  }
  unsigned long long id = 0;
  if (driver.cuStreamGetId(handle, &id) != CUDA_SUCCESS) return std::nullopt;
  return id;
}

bool is_followed() noexcept { return StreamOrder::follows_events() && !forked; }

template <StreamZero Zero, class... Flags>
CUresult record_event(CUevent event, CUstream handle, Flags... /*flags*/) {
  if (!is_followed()) return passed_on;
  bool is_noted = false;
  attempt("follow an event", [&] {
    if (const auto stream = id_of(named(handle, Zero))) {
      StreamOrder::note_record(event, *stream);
      is_noted = true;
    }
  });
  if (!is_noted) StreamOrder::forget(event);
  return passed_on;
}

template <StreamZero Zero>
CUresult wait_for_event(CUstream handle, CUevent event, unsigned /*flags*/) {
  if (!is_followed()) return passed_on;
  attempt("follow an event", [&] {
    if (const auto stream = id_of(named(handle, Zero))) StreamOrder::note_wait(*stream, event);
  });
  return passed_on;
}

// A new event may get the same handle.
CUresult destroy_event(CUevent event) {
  if (is_followed()) StreamOrder::forget(event);
  return passed_on;
}

}  // namespace

void serve_events(ServedCalls& calls) {
  using enum StreamZero;
  serve<record_event<legacy>>(calls, "cuEventRecord");
  serve<record_event<per_thread>>(calls, "cuEventRecord_ptsz");
  serve<record_event<legacy, unsigned>>(calls, "cuEventRecordWithFlags");
  serve<record_event<per_thread, unsigned>>(calls, "cuEventRecordWithFlags_ptsz");
  serve<wait_for_event<legacy>>(calls, "cuStreamWaitEvent");
  serve<wait_for_event<per_thread>>(calls, "cuStreamWaitEvent_ptsz");
  serve<destroy_event>(calls, "cuEventDestroy_v2");
}

}  // namespace quarry::detail::served
