// Follows the beginnings and ends of captures, and the ends of streams and of primary contexts.

#include <dlfcn.h>

#include <cstdlib>
#include <set>

#include "buffers/raw.hpp"
#include "platform/sight.hpp"
#include "process/registry.hpp"
#include "requests/allocator_core.hpp"
#include "served/idle_memory.hpp"
#include "served/ipc.hpp"
#include "served/streams.hpp"
#include "served/table.hpp"
#include "support/lazy.hpp"

namespace quarry::detail::served {
namespace {

/// The streams on which the open captures began. One that ends unseen only costs time.
class Origins {
 public:
  static Origins& get() {
    static constinit Lazy<Origins> instance;
    return instance.get();
  }

  void add(CUstream handle) {
    const std::scoped_lock lock(mutex_);
    streams_.insert(identity_of(handle));
  }

  void end_capture_on(CUstream handle) noexcept {
    const std::scoped_lock lock(mutex_);
    if (!streams_.extract(identity_of(handle)).empty()) Sight::note_end_of_capture();
  }

 private:
  /// Of the default streams, only a thread's own can be captured.
  static const void* identity_of(CUstream handle) noexcept {
    return handle == nullptr || handle == CU_STREAM_PER_THREAD
               ? static_cast<const void*>(&makes_own_calls)
               : handle;
  }

  Mutex mutex_;
  std::multiset<const void*> streams_;
};

template <Hook Begin, class... Others>
CUresult begin_capture(CUstream handle, Others... others) {
  Sight::note_capture();
  Rollback uncount(Sight::note_end_of_capture);
  Origins::get().add(handle);
  uncount.commit();
  const CUresult status = Begin.original(handle, others...);
  if (status != CUDA_SUCCESS) Origins::get().end_capture_on(handle);
  return status;
}

template <Hook Begin>
constexpr auto begin_new_graph = begin_capture<Begin, CUstreamCaptureMode>;

template <Hook Begin>
constexpr auto begin_in_graph =
    begin_capture<Begin, CUgraph, const CUgraphNode*, const CUgraphEdgeData*, std::size_t,
                  CUstreamCaptureMode>;

template <Hook End>
CUresult end_capture(CUstream handle, CUgraph* graph) {
  const CUresult status = End.original(handle, graph);
  if (status == CUDA_SUCCESS || status == CUDA_ERROR_STREAM_CAPTURE_INVALIDATED ||
      status == CUDA_ERROR_STREAM_CAPTURE_UNJOINED) {
    Origins::get().end_capture_on(handle);
  }
  return status;
}

CUresult destroy_stream(CUstream handle) {
  forget_stream(handle);
  return passed_on;
}

/// The pool's memory belongs to no context, so the driver has left it.
void give_back_after_reset(Device device) {
  ServedGpu& gpu = ServedGpu::of(device);
  forget_streams_of(gpu);
  gpu.surplus.note_reset();
  free_blocks_lost_in_reset(device);
  for (const auto& allocator : all_allocators()) {
    AllocatorCore& core = AllocatorCore::of(*allocator);
    if (allocator->device() != device || !core.strategy.epoch().has_ended()) continue;
    core.recovery.take_back_freed_blocks();
    if (core.strategy.traits().cache_survives_reset) core.strategy.trim(0);
  }
}

/// The last release of a primary context resets it.
template <Hook End>
CUresult end_context(CUdevice ordinal) {
  const auto paused = pause_watching(ordinal);
  const Epoch epoch = Sight::has_hooks() ? Epoch::running(ordinal).value_or(Epoch()) : Epoch();
  std::unique_lock<std::shared_mutex> ending;
  if (!epoch.is_host()) ending = std::unique_lock(ServedGpu::of(ordinal).ending);
  const CUresult status = End.original(ordinal);
  if (!epoch.has_ended()) return status;
  Sight::note_end_of_epoch();
  attempt("give memory back after a reset", [&] {
    close_handles_of(epoch.context());
    give_back_after_reset(ordinal);
  });
  return status;
}

/// Python does not free all its objects at exit, so `check` must not call their blocks leaks.
void excuse_pythons_blocks() {
  if (forked || dlsym(RTLD_DEFAULT, "Py_IsInitialized") == nullptr) return;
  const auto is_checked = [](const RawRecord& each) {
    return each.origin != RawOrigin::quarry && each.requests->root().debug.checker;
  };
  attempt("look at the blocks that are left", [&] {
    for (const RawRecord& block : copy_raw_records(is_checked)) {
      block.requests->root().blocks.edit(block.pointer,
                                         [](BlockRecord& record) { record.is_frameworks = true; });
    }
  });
}

}  // namespace

void serve_lifetimes(ServedCalls& calls) {
  Sight::before_own_stream_ends = forget_stream;
  std::atexit(excuse_pythons_blocks);
#define QUARRY_SERVE(handler, name) serve<handler<Hook(name)>>(calls, name)
  serve<begin_capture<"cuStreamBeginCapture">>(calls, "cuStreamBeginCapture");
  serve<begin_capture<"cuStreamBeginCapture_ptsz">>(calls, "cuStreamBeginCapture_ptsz");
  QUARRY_SERVE(begin_new_graph, "cuStreamBeginCapture_v2");
  QUARRY_SERVE(begin_new_graph, "cuStreamBeginCapture_v2_ptsz");
  QUARRY_SERVE(begin_in_graph, "cuStreamBeginCaptureToGraph");
  QUARRY_SERVE(begin_in_graph, "cuStreamBeginCaptureToGraph_ptsz");
  QUARRY_SERVE(end_capture, "cuStreamEndCapture");
  QUARRY_SERVE(end_capture, "cuStreamEndCapture_ptsz");
  QUARRY_SERVE(end_context, "cuDevicePrimaryCtxReset");
  QUARRY_SERVE(end_context, "cuDevicePrimaryCtxReset_v2");
  QUARRY_SERVE(end_context, "cuDevicePrimaryCtxRelease");
  QUARRY_SERVE(end_context, "cuDevicePrimaryCtxRelease_v2");
#undef QUARRY_SERVE
  serve<destroy_stream>(calls, "cuStreamDestroy");
  serve<destroy_stream>(calls, "cuStreamDestroy_v2");
}

}  // namespace quarry::detail::served
