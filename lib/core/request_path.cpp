#include "core/request_path.hpp"

#include <limits>

#include <quarry/error.hpp>

#include "core/allocator_core.hpp"
#include "core/out_of_memory_message.hpp"
#include "platform/capture.hpp"
#include "support/log.hpp"

namespace quarry::detail {

bool RequestPath::legacy_stream_is_usable() const noexcept {
  const Epoch& epoch = parts_.strategy.epoch();
  if (!epoch.alive()) return false;
  const ContextGuard guard(epoch);
  CUstreamCaptureStatus status{};
  return driver.cuStreamIsCapturing(CU_STREAM_LEGACY, &status) == CUDA_SUCCESS;
}

void* RequestPath::allocate_slowly(std::size_t bytes, StreamRef stream, std::size_t alignment) {
  if (!is_power_of_two(alignment)) {
    throw InvalidArgument("the alignment " + std::to_string(alignment) + " is not a power of two");
  }
  if (bytes == 0) return nullptr;
  alignment = std::max(alignment, default_alignment);
  const std::size_t padding =
      alignment - default_alignment + (parts_.debug.checker ? 2 * Checker::guard_bytes : 0);
  if (bytes > std::numeric_limits<std::size_t>::max() - padding - default_alignment) {
    throw InvalidArgument("a size of " + std::to_string(bytes) +
                          " bytes overflows when aligned to " + std::to_string(alignment));
  }
  prepare(stream);

  const Epoch& epoch = parts_.strategy.epoch();
  BlockRecord record{.bytes = bytes, .underlying = {nullptr, bytes + padding}};
  if (current_label != nullptr) record.label = *current_label;
  const StreamMode mode = mode_of(epoch, stream);
  if (mode == StreamMode::running) {
    if (stream.get() == CU_STREAM_PER_THREAD) {
      record.per_thread_key = bare_stream_key(epoch, stream);
    }
    obtain_block(record, alignment, stream, false);
  } else {
    // A graph may be launched at any time and on any stream, so its memory must be idle from now.
    const ContextGuard guard(epoch);
    const RelaxedCapture relaxed(epoch);
    if (mode == StreamMode::capturing) record.capture = parts_.graph_blocks.capture_on(stream);
    const StreamState* state = StreamAccess::state(stream);
    if (record.capture != nullptr && state != nullptr) {
      record.underlying = parts_.graph_blocks.reuse(*record.capture, *state, bytes + padding)
                              .value_or(record.underlying);
    }
    obtain_block(record, alignment, parts_.strategy.side_stream(), true);
  }
  parts_.live.add(bytes);
  if (parts_.debug.tracer)
    parts_.debug.tracer->write("allocate", record.pointer, bytes, stream, record.label.get());
  return record.pointer;
}

void RequestPath::prepare(StreamRef stream) {
  const StrategyCalls& strategy = parts_.strategy;
  strategy.epoch().require("allocator");
  if (const StreamState* state = StreamAccess::state(stream)) {
    if (state->device() != strategy.device()) {
      throw InvalidArgument("a stream of " + state->device().to_string() + " cannot allocate on " +
                            strategy.device().to_string());
    }
    state->epoch().require("stream");
  }
  if (!fast_path_open_) {
    // This cannot be done in the constructor, when no `shared_ptr` owns the allocator yet.
    AllocatorCore::of(strategy.allocator()).add_to_registry();
    if (!parts_.debug.any()) fast_path_open_ = true;
  }
  parts_.deferred_frees.prepare_for(stream);
  DeferredFrees::collect_everywhere();
}

void RequestPath::obtain_block(BlockRecord& record, std::size_t alignment, StreamRef stream,
                               bool must_be_idle) {
  StrategyCalls& strategy = parts_.strategy;
  DebugOptions& debug = parts_.debug;
  StrategyBlock& underlying = record.underlying;
  const bool is_reused = underlying.pointer != nullptr;
  if (!is_reused) {
    underlying.pointer = parts_.recovery.allocate(underlying.bytes, record.bytes, stream);
  }
  if (underlying.pointer == nullptr) {
    if (debug.tracer)
      debug.tracer->write("allocate failure", nullptr, record.bytes, stream, record.label.get());
    throw OutOfMemory(record.bytes, out_of_memory_message(strategy.allocator(), record.bytes));
  }
  Rollback rollback([&] {
    if (!is_reused) return strategy.deallocate(underlying, stream);
    attempt("return a graph's temporary", [&] {
      DeferredBlock block{.record = record, .graphs = {record.capture}};
      parts_.graph_blocks.add(block, nullptr);
    });
  });

  const auto start = reinterpret_cast<std::uintptr_t>(underlying.pointer);
  const std::size_t offset =
      round_up(start + (debug.checker ? Checker::guard_bytes : 0), alignment) - start;
  if (offset + record.bytes > underlying.bytes) {
    throw Error("the strategy " + strategy.allocator().spec() +
                " returned a block that is not aligned to 256 bytes");
  }
  record.pointer = static_cast<std::byte*>(underlying.pointer) + offset;
  if (debug.checker) debug.checker->guard(record, stream);
  if (debug.poisons) poison(strategy.epoch(), record, stream);
  if (must_be_idle || (debug.poisons && strategy.traits().host_visible)) {
    wait_for_stream(strategy.epoch(), stream);
  }
  if (underlying.bytes != record.bytes || record.label != nullptr || record.capture != nullptr ||
      record.per_thread_key) {
    parts_.blocks.add(record);
  }
  rollback.commit();
}

void RequestPath::deallocate_slowly(void* pointer, std::size_t bytes, StreamRef stream) noexcept {
  if (pointer == nullptr || (forked && !parts_.strategy.epoch().is_host())) return;
  std::optional<BlockRecord> known = parts_.blocks.remove(pointer);
  if (auto& checker = parts_.debug.checker) {
    attempt("check a free", [&] {
      known ? checker->note_free(*known, bytes) : checker->reject_free(pointer, bytes);
    });
    if (!known) return;
  }
  BlockRecord record = std::move(known).value_or(BlockRecord{.pointer = pointer});
  if (record.bytes == 0) {
    if (bytes == 0) return;
    record.bytes = bytes;
    record.underlying = {pointer, bytes};
  }
  parts_.live.remove(record.bytes);
  if (parts_.debug.tracer) parts_.debug.tracer->write("free", pointer, record.bytes, stream);
  parts_.deferred_frees.free(std::move(record), stream);
  DeferredFrees::collect_everywhere();
}

void RequestPath::use_on(void* pointer, const Stream& stream) {
  if (pointer == nullptr || stream.device().is_host()) return;
  parts_.strategy.epoch().require("allocator");
  if (parts_.debug.checker && !parts_.blocks.has(pointer)) {
    throw InvalidArgument("use_on was given a pointer that is not a live block of this allocator");
  }
  // The freeing thread cannot name this thread's default stream, but the legacy one waits for it.
  parts_.blocks.add_stream(
      pointer, stream.get() == CU_STREAM_PER_THREAD ? Stream::legacy(stream.device()) : stream);
}

}  // namespace quarry::detail
