#include "core/supervisor.hpp"

#include <limits>

#include <quarry/error.hpp>

#include "core/census.hpp"
#include "platform/capture.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// Runs after the program's own static objects, and so their buffers, are gone.
[[gnu::destructor]] void report_leaks_at_exit() {
  if (forked) return;
  attempt("look for leaks", [] {
    for (const auto& allocator : census()) Supervisor::of(*allocator).report_leaks();
  });
}

}  // namespace

Supervisor::Supervisor(Allocator& strategy, Device device, bool counts_blocks)
    : strategy_(strategy),
      device_(device),
      counts_blocks_(counts_blocks),
      epoch_(Epoch::current(device)) {
  configure_logging();
}

Supervisor::~Supervisor() {
  if (!forked) report_leaks();
}

void Supervisor::configure(const Spec& spec) {
  if (meter_.stats().allocations != 0) {
    throw InvalidArgument("the strategy " + spec.name() +
                          " must make a new allocator, not one in use");
  }
  spec_ = spec.to_string();
  if (const auto limit = spec.size("limit")) budget_.set_limit(limit);
  poisons_ = spec.flag("poison").value_or(poisons_);
  if (spec.flag("check").value_or(false) && !checker_) {
    checker_.emplace(epoch_);
    log_errors_by_default();
  }
  if (auto path = spec.text("trace")) tracer_.emplace(std::move(*path));
  plain_ = false;
  if (!enrolled_.exchange(true)) enrol(strategy_.weak_from_this());
  log(Level::info, "made the allocator ", spec_, " on ", device_.to_string());
}

bool Supervisor::legacy_is_running() const noexcept {
  if (!epoch_.alive()) return false;
  const ContextGuard guard(epoch_);
  CUstreamCaptureStatus status{};
  return driver.cuStreamIsCapturing(CU_STREAM_LEGACY, &status) == CUDA_SUCCESS;
}

void* Supervisor::take_guarded(std::size_t bytes, StreamRef stream) {
  const ContextGuard guard(epoch_);
  const RelaxedCapture relaxed(epoch_);
  const auto take = [&]() -> void* {
    try {
      return strategy_.do_allocate(bytes, stream);
    } catch (const OutOfMemory&) {
      return nullptr;  // From another allocator that the strategy is built on.
    }
  };
  return counts_blocks_ ? budget_.obtain(round_up(bytes, granule), take) : take();
}

void Supervisor::give_guarded(Extent extent, StreamRef stream) noexcept {
  const ContextGuard guard(epoch_);
  const RelaxedCapture relaxed(epoch_);
  strategy_.do_deallocate(extent.pointer, extent.bytes, stream);
  if (counts_blocks_) budget_.unreserve(round_up(extent.bytes, granule));
}

void* Supervisor::allocate_slowly(std::size_t bytes, StreamRef stream, std::size_t alignment) {
  if (!is_power_of_two(alignment)) {
    throw InvalidArgument("the alignment " + std::to_string(alignment) + " is not a power of two");
  }
  if (bytes == 0) return nullptr;
  alignment = std::max(alignment, default_alignment);
  const std::size_t padding =
      alignment - default_alignment + (checker_ ? 2 * Checker::guard_bytes : 0);
  if (bytes > std::numeric_limits<std::size_t>::max() - padding - granule) {
    throw InvalidArgument("a size of " + std::to_string(bytes) +
                          " bytes overflows when aligned to " + std::to_string(alignment));
  }
  prepare(stream);

  Entry entry{.bytes = bytes, .extent = {nullptr, bytes + padding}};
  if (current_label != nullptr) entry.label = *current_label;
  const StreamMode mode = mode_of(epoch_, stream);
  if (mode == StreamMode::running) {
    if (stream.get() == CU_STREAM_PER_THREAD)
      entry.per_thread_key = bare_stream_key(epoch_, stream);
    place(entry, alignment, stream, false);
  } else {
    // A graph may be launched at any time and on any stream, so its memory must be idle from now
    // on.
    const ContextGuard guard(epoch_);
    const RelaxedCapture relaxed(epoch_);
    if (mode == StreamMode::capturing) entry.capture = holds_.capture_on(stream);
    const StreamState* state = StreamAccess::state(stream);
    if (entry.capture != nullptr && state != nullptr) {
      entry.extent =
          holds_.reuse(*entry.capture, *state, entry.extent.bytes).value_or(entry.extent);
    }
    place(entry, alignment, side_stream(), true);
  }
  meter_.add(bytes);
  if (tracer_) tracer_->write("allocate", entry.pointer, bytes, stream);
  return entry.pointer;
}

void Supervisor::prepare(StreamRef stream) {
  epoch_.require("allocator");
  if (const StreamState* state = StreamAccess::state(stream)) {
    if (state->device() != device_) {
      throw InvalidArgument("a stream of " + state->device().to_string() + " cannot allocate on " +
                            device_.to_string());
    }
    state->epoch().require("stream");
  }
  if (!plain_) {
    // Only now is it sure that the strategy is fully built, and owned by whoever will own it.
    if (!enrolled_) {
      const std::scoped_lock lock(mutex_);
      if (!enrolled_) enrol(strategy_.weak_from_this());
      enrolled_ = true;
    }
    if (!checker_ && !tracer_ && !poisons_) plain_ = true;
  }
  if (stream.get() == CU_STREAM_PER_THREAD) expect_threads_to_end();
  collect_from_all_graphs();
}

void Supervisor::expect_threads_to_end() {
  if (expects_threads_to_end_) return;
  start_callback_thread(epoch_, side_stream());
  expects_threads_to_end_ = true;
}

void Supervisor::place(Entry& entry, std::size_t alignment, StreamRef stream, bool must_be_idle) {
  const bool is_reused = entry.extent.pointer != nullptr;
  if (!is_reused) entry.extent.pointer = take_or_recover(entry.extent.bytes, entry.bytes, stream);
  Rollback rollback([&] {
    if (!is_reused) return give(entry.extent, stream);
    attempt("return a graph's temporary", [&] {
      Hold hold{.entry = entry, .graphs = {entry.capture}};
      holds_.add(hold, strategy_.weak_from_this().lock());
    });
  });

  const auto start = reinterpret_cast<std::uintptr_t>(entry.extent.pointer);
  const std::size_t offset =
      round_up(start + (checker_ ? Checker::guard_bytes : 0), alignment) - start;
  if (offset + entry.bytes > entry.extent.bytes) {
    throw Error("the strategy " + spec_ + " returned a block that is not aligned to 256 bytes");
  }
  entry.pointer = static_cast<std::byte*>(entry.extent.pointer) + offset;
  if (checker_) checker_->guard(entry, stream);
  if (poisons_) poison(epoch_, entry, stream);
  if (must_be_idle || (poisons_ && traits_.host_visible)) drain_stream(epoch_, stream);
  if (entry.extent.bytes != entry.bytes || entry.label != nullptr || entry.capture != nullptr ||
      entry.per_thread_key) {
    ledger_.add(entry);
  }
  rollback.commit();
}

void Supervisor::deallocate_slowly(void* pointer, std::size_t bytes, StreamRef stream) noexcept {
  if (pointer == nullptr || (forked && !epoch_.is_host())) return;
  std::optional<Entry> known = ledger_.remove(pointer);
  if (checker_) {
    attempt("check a free", [&] {
      known ? checker_->note_free(*known, bytes) : checker_->reject_free(pointer, bytes);
    });
    if (!known) return;
  }
  Entry entry = std::move(known).value_or(Entry{.pointer = pointer});
  if (entry.bytes == 0) {
    if (bytes == 0) return;
    entry.bytes = bytes;
    entry.extent = {pointer, bytes};
  }
  meter_.remove(entry.bytes);
  if (tracer_) tracer_->write("free", pointer, entry.bytes, stream);
  release(std::move(entry), stream);
  collect_from_all_graphs();
}

void Supervisor::use_on(void* pointer, const Stream& stream) {
  if (pointer == nullptr || stream.device().is_host()) return;
  epoch_.require("allocator");
  if (checker_ && !ledger_.has(pointer)) {
    throw InvalidArgument("use_on was given a pointer that is not a live block of this allocator");
  }
  // The thread that frees may not reach this thread's default stream, but the legacy one follows
  // it.
  ledger_.add_stream(
      pointer, stream.get() == CU_STREAM_PER_THREAD ? Stream::legacy(stream.device()) : stream);
}

bool Supervisor::can_trim() const noexcept {
  return epoch_.alive() || (traits_.outlasts_reset && Epoch::running(device_));
}

void Supervisor::trim() {
  if (!can_trim()) epoch_.require("allocator");
  collect_from_all_graphs();
  collect_from_graphs(true);
  const ContextGuard guard(epoch_);
  const RelaxedCapture relaxed(epoch_);
  strategy_.do_trim();
}

void Supervisor::enable_peer_access(Device peer) {
  if (peer == device_) return;
  if (peer.is_host() || device_.is_host()) throw InvalidArgument("peer access is between two GPUs");
  epoch_.require("allocator");
  require_gpu(peer);
  int possible = 0;
  check(driver.cuDeviceCanAccessPeer(&possible, peer.ordinal(), device_.ordinal()),
        "querying peer access");
  if (possible == 0) {
    throw Unsupported(peer.to_string() + " has no peer link to " + device_.to_string());
  }
  const RelaxedCapture relaxed(epoch_);
  strategy_.do_enable_peer_access(peer);
}

Stats Supervisor::stats() const {
  if (!epoch_.is_host()) require_no_fork();
  Stats stats = meter_.stats();
  stats.reserved_bytes = budget_.reserved();
  stats.peak_reserved_bytes = std::max(budget_.peak(), stats.reserved_bytes);
  strategy_.do_complete_stats(stats);
  return stats;
}

void Supervisor::set_misuse_handler(Allocator::MisuseHandler handler) {
  if (!checker_) throw InvalidArgument("a misuse handler needs the option check, unlike " + spec_);
  checker_->set_handler(std::move(handler));
}

void Supervisor::report_leaks() const noexcept {
  if (checker_) attempt("report leaks", [&] { checker_->report_leaks(ledger_); });
}

Stream Supervisor::side_stream() {
  const std::scoped_lock lock(mutex_);
  if (!side_stream_) side_stream_ = Stream::create(device_);
  return *side_stream_;
}

}  // namespace quarry::detail
