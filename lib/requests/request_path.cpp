#include "requests/request_path.hpp"

#include <algorithm>
#include <limits>

#include <quarry/error.hpp>

#include "platform/capture.hpp"
#include "platform/sharing_hooks.hpp"
#include "requests/allocator_core.hpp"
#include "requests/graph_segments.hpp"
#include "requests/out_of_memory_message.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// The side stream, to obtain a block for `user` on. A framework's block can still be sent then.
Stream side_stream_for(StreamRef user, StrategyCalls& strategy) {
  const FrameworkStream* framework = framework_of(user);
  const Stream& side = strategy.side_stream();
  if (framework == nullptr || !(framework->sends_blocks || Sight::has_hooks())) return side;
  return StreamState::open(strategy.device(), strategy.epoch(), side.get(), false,
                           framework->sends_blocks ? for_tensors : for_arrays);
}

}  // namespace

AllocatorCore& RequestPath::root() const noexcept {
  AllocatorCore* parent = parts_.strategy.traits().parent;
  return parent != nullptr ? parent->requests.root()
                           : AllocatorCore::of(parts_.strategy.allocator());
}

bool RequestPath::survives_reset() const noexcept {
  return root().strategy.traits().cache_survives_reset;
}

bool RequestPath::unusual_stream_allows_fast_path(const StreamRef& stream) const noexcept {
  const StreamState* state = StreamAccess::state(stream);
  if (state != nullptr && state->device() != device_) return false;
  if (epoch_.is_host()) return true;
  const FrameworkStream* framework = framework_of(stream);
  if (a_hold_has_ended.load(std::memory_order_relaxed) ||
      (framework != nullptr && !framework->outlives_its_blocks)) {
    return false;
  }
  if (stream.get() != CU_STREAM_LEGACY) {
    return state == nullptr && stream.get() != CU_STREAM_PER_THREAD && is_running(stream) &&
           runs_in(epoch_, stream);
  }
  const bool is_current = epoch_.is_current();
  if (!is_current && !(epoch_.alive() && runs_in(epoch_, stream))) return false;
  if (framework != nullptr) return true;  // Nothing is queued on such a stream.
  const ContextGuard guard(is_current ? nullptr : epoch_.context());
  CUstreamCaptureStatus status{};
  return driver.cuStreamIsCapturing(CU_STREAM_LEGACY, &status) == CUDA_SUCCESS;
}

void* RequestPath::allocate_slowly(std::size_t bytes, StreamRef stream, std::size_t alignment,
                                   Exportable exportable) {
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
  record.label = current_label();
  if (exportable == Exportable::yes) record.chunk_bytes = chunk_size(bytes + padding);
  const StreamMode mode = mode_of(epoch, stream);
  if (mode == StreamMode::running) require_servable(epoch, stream);
  record.is_frameworks = framework_of(stream) != nullptr;
  if (mode == StreamMode::capturing) {
    const ContextGuard guard(epoch);
    const RelaxedCapture relaxed(epoch);
    record.capture = parts_.held_blocks.capture_on(stream);
    record.zone = current_zone();
    if (exportable == Exportable::no && !place_in_graph_pool(record, stream)) {
      record.underlying =
          parts_.deferred_frees.reuse_temporary(*record.capture, stream, bytes, alignment)
              .value_or(record.underlying);
    }
  }
  if (record.underlying.pointer == nullptr && alignment == texture_alignment &&
      exportable == Exportable::no && fits_budget(bytes)) {
    parts_.named_blocks.place(record, stream);
  }
  // Nothing is queued on a framework's stream, so it serves in a capture too. Guard bytes and
  // poison would have to be.
  if (record.is_frameworks ? !parts_.debug.touches_blocks() : mode == StreamMode::running) {
    if (stream.get() == CU_STREAM_PER_THREAD && !record.is_frameworks) {
      record.per_thread_key = bare_stream_key(epoch, stream);
    }
    obtain_block(record, alignment, stream, false);
  } else {
    // A graph may be launched at any time and on any stream, so its memory must be idle from now.
    const ContextGuard guard(epoch);
    const RelaxedCapture relaxed(epoch);
    obtain_block(record, alignment, side_stream_for(stream, parts_.strategy), true);
  }
  if (tracer_ != nullptr)
    tracer_->write("allocate", record.pointer, bytes, stream, record.label.get());
  return record.pointer;
}

std::size_t RequestPath::chunk_size(std::size_t bytes) const {
  StrategyCalls& strategy = root().strategy;
  if (strategy.traits().host_visible) {
    throw Unsupported("the host can reach the memory of " + strategy.allocator().spec() +
                      ", but only a GPU's own memory can be shareable");
  }
  return strategy.shareable_chunks().chunk_size(std::min(bytes, largest_request));
}

// A graph pool also serves the budgets of its allocator.
std::shared_ptr<PooledCapture> RequestPath::pooled(std::uint64_t capture_id) const noexcept {
  if (auto capture = parts_.held_blocks.pooled(capture_id)) return capture;
  const AllocatorCore* parent = parts_.strategy.traits().parent;
  return parent != nullptr ? parent->requests.pooled(capture_id) : nullptr;
}

bool RequestPath::place_in_graph_pool(BlockRecord& record, StreamRef stream) {
  std::shared_ptr<PooledCapture> capture = pooled(record.capture->capture_id);
  // Another graph would overwrite guard bytes and poison. A framework has pools of its own.
  if (capture == nullptr || root().debug.touches_blocks() || record.is_frameworks) return false;
  // A replacement must keep its contents for as long as the block that it replaces would have.
  if (replaced_block != nullptr &&
      (replaced_block->segment == nullptr || replaced_block->capture != record.capture)) {
    return false;
  }
  capture = parts_.held_blocks.join(*record.capture, capture);
  const StreamState* state = StreamAccess::state(stream);
  const CapturePlace request{capture->number, state != nullptr ? state->key() : 0,
                             capture->order.point_of(stream, Edges::not_programmatic)};
  if (!capture->pool->place(record, parts_.strategy.allocator(), request,
                            GraphSegments::Fit::close)) {
    grow_graph_pool(record, capture->pool, request);
  }
  Rollback rollback([&] { parts_.deferred_frees.return_temporary(record); });
  record.segment->keep_for(*record.capture, stream);
  rollback.commit();
  return true;
}

void RequestPath::grow_graph_pool(BlockRecord& record, const std::shared_ptr<GraphSegments>& pool,
                                  const CapturePlace& request) {
  StrategyCalls& strategy = parts_.strategy;
  const Stream& stream = strategy.side_stream();
  const ZoneScope in_no_region({});  // Any graph of the pool may get any part of a segment.
  const auto obtain = [&](std::size_t bytes) {
    BlockRecord memory{.bytes = bytes, .underlying = {nullptr, bytes}, .label = record.label};
    ask_strategy(memory, default_alignment, stream);
    Rollback give_back([&] { strategy.deallocate(memory.underlying, stream); });
    if (strategy.is_budget() && !parts_.live.add(bytes)) refuse(memory, stream, "");
    Rollback uncount([&] { strategy.is_budget() ? parts_.live.remove(bytes) : void(); });
    auto segment = parts_.deferred_frees.hold_segment(memory.underlying, pool);
    uncount.commit();
    give_back.commit();
    pool->place_in_new(record, std::move(segment), memory.underlying.pointer, request);
  };
  const std::size_t needed = record.underlying.bytes;
  try {
    const auto is_optional = set_for_scope(request_is_optional, true);
    return obtain(pool->next_segment_size(needed));
  } catch (const OutOfMemory&) {  // Memory is short, so any idle space will do.
  }
  parts_.recovery.take_back_freed_blocks();
  if (pool->place(record, strategy.allocator(), request, GraphSegments::Fit::any)) return;
  try {
    obtain(needed);
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(error.requested_bytes(),
                      std::string(error.what()) +
                          " This graph's pool has no idle piece of that size, and cannot join "
                          "smaller ones: capture the largest graph first, or give the pool its "
                          "need as expected_bytes.");
  }
}

void RequestPath::require_stream_of_device(StreamRef stream) const {
  const StrategyCalls& strategy = parts_.strategy;
  strategy.epoch().require("allocator");
  if (const StreamState* state = StreamAccess::state(stream)) {
    if (state->device() != strategy.device()) {
      throw InvalidArgument("a stream of " + state->device().to_string() + " cannot allocate on " +
                            strategy.device().to_string());
    }
    state->epoch().require("stream");
  }
}

void RequestPath::prepare(StreamRef stream) {
  const std::uint64_t mark = Sight::mark();
  require_stream_of_device(stream);
  if (alive_at_ != mark && root().strategy.traits().queues_only_waits) alive_at_ = mark;
  if (!fast_path_open_) {
    // This cannot be done in the constructor, when no `shared_ptr` owns the allocator yet. A budget
    // has no cache for others to trim.
    if (!parts_.strategy.is_budget()) root().add_to_registry();
    if (!root().debug.touches_blocks()) fast_path_open_ = true;
  }
  parts_.deferred_frees.prepare_for(stream);
  DeferredFrees::collect_everywhere();
  if (parts_.deferred_frees.has_recorded()) parts_.deferred_frees.collect_recorded();
}

void RequestPath::ask_strategy(BlockRecord& record, std::size_t alignment, StreamRef stream) {
  StrategyCalls& strategy = parts_.strategy;
  const std::size_t padded = record.underlying.bytes;
  const bool may_skip_padding = alignment == texture_alignment && !parts_.debug.checker;
  std::string cause;
  const auto ask = [&]() -> void* {
    if (!fits_budget(std::max(record.bytes, record.chunk_bytes))) return nullptr;
    if (record.is_driver_block) return strategy.driver_blocks().allocate(padded);
    if (record.chunk_bytes != 0) {
      return strategy.is_budget()
                 ? strategy.builtin()->allocate_shareable(padded, stream)
                 : strategy.shareable_chunks().allocate(record.chunk_bytes, stream);
    }
    const std::size_t spare = std::max(record.capacity, record.bytes) - record.bytes;
    if (may_skip_padding) {
      record.underlying.bytes = record.bytes + spare;
      void* pointer = strategy.allocate_for_texture(record.underlying.bytes, stream, &cause);
      if (!strategy.needs_padding() || pointer != nullptr) return pointer;
    }
    record.underlying.bytes = padded + spare;
    return strategy.allocate(padded + spare, stream, &cause);
  };
  if (padded > largest_request) refuse(record, stream, cause);
  void* pointer = ask();
  if (pointer == nullptr) {
    record.capacity = 0;  // Nothing is spared in a shortage.
    record.underlying.bytes = std::min(record.underlying.bytes, padded);
    const bool is_separate = record.chunk_bytes != 0 || record.is_driver_block;
    pointer = parts_.recovery.retry(std::max(record.chunk_bytes, record.underlying.bytes),
                                    record.bytes, ask, Recovery::Refuser{is_separate});
  }
  if (pointer == nullptr) refuse(record, stream, cause);
  record.underlying.pointer = pointer;
}

void RequestPath::trace_refusal(std::size_t bytes, StreamRef stream,
                                const LabelText& label) const noexcept {
  if (tracer_ == nullptr) return;
  StrategyCalls& strategy = parts_.strategy;
  tracer_->write_failure(strategy.allocator(), strategy.memory_device(), bytes, stream,
                         label.get());
}

void RequestPath::refuse(const BlockRecord& record, StreamRef stream,
                         const std::string& cause) const {
  if (request_is_optional) throw OutOfMemory(record.bytes, "there is no memory to spare");
  if (!request_has_fallback) trace_refusal(record.bytes, stream, record.label);
  std::string message = out_of_memory_message(parts_.strategy.allocator(), record.bytes, cause);
  if (record.chunk_bytes > record.bytes) {
    message +=
        " This shareable block needs a whole chunk of " + format_size(record.chunk_bytes) + '.';
  }
  throw OutOfMemory(record.bytes, message);
}

void RequestPath::obtain_block(BlockRecord& record, std::size_t alignment, StreamRef stream,
                               bool must_be_idle) {
  StrategyCalls& strategy = parts_.strategy;
  DebugOptions& debug = parts_.debug;
  const StrategyBlock& underlying = record.underlying;
  const bool is_reused = underlying.pointer != nullptr;
  if (!is_reused) ask_strategy(record, alignment, stream);
  Rollback rollback([&] {
    if (is_reused && parts_.named_blocks.keep(underlying)) return;
    if (is_reused) return parts_.deferred_frees.return_temporary(record);
    if (!parts_.deferred_frees.unmaps(record)) return strategy.deallocate(underlying, stream);
    attempt("wait for a new chunk's stream", [&] { wait_for_stream(strategy.epoch(), stream); });
    strategy.deallocate_idle(underlying);
  });

  const auto start = reinterpret_cast<std::uintptr_t>(underlying.pointer);
  const std::size_t offset =
      round_up(start + (debug.checker ? Checker::guard_bytes : 0), alignment) - start;
  if (offset + record.bytes > underlying.bytes) {
    throw Error("the strategy " + strategy.allocator().spec() +
                " returned a block that is not aligned to 256 bytes");
  }
  record.pointer = static_cast<std::byte*>(underlying.pointer) + offset;
  if (debug.checker) debug.checker->guard(record.for_checker(), stream);
  if (debug.poisons) poison(strategy.epoch(), record.for_checker(), stream);
  if (must_be_idle ||
      (debug.poisons && !strategy.epoch().is_host() && is_host_visible(record.pointer))) {
    wait_for_stream(strategy.epoch(), stream);
  }
  count(record, stream);
  rollback.commit();
}

void* RequestPath::count_with_label(StrategyBlock block, StreamRef stream) {
  Rollback rollback([&] { parts_.strategy.deallocate(block, stream); });
  const BlockRecord record{block.pointer, block.bytes, block, current_label()};
  count(record, stream);
  rollback.commit();
  if (tracer_ != nullptr)
    tracer_->write("allocate", block.pointer, block.bytes, stream, record.label.get());
  return block.pointer;
}

void RequestPath::count(const BlockRecord& record, StreamRef stream) {
  Rollback forget_record([&] { std::ignore = parts_.blocks.remove(record.pointer); });
  if (record.is_special() || record.label != nullptr) parts_.blocks.put(record);
  if (record.label != nullptr) parts_.labels.add(*record.label, record.bytes);
  if (!parts_.live.add(parts_.deferred_frees.counted_bytes(record))) {
    // Other threads have used up the budget meanwhile.
    if (record.label != nullptr) parts_.labels.remove(*record.label, record.bytes);
    refuse(record, stream, "");
  }
  forget_record.commit();
}

void RequestPath::deallocate_slowly(void* pointer, std::size_t bytes, StreamRef stream,
                                    const OtherUse* other) noexcept {
  if (pointer == nullptr || (forked && !parts_.strategy.epoch().is_host())) return;
  std::optional<BlockRecord> known = parts_.blocks.remove(pointer);
  // Without `check`, a wrong size would go unseen, and leak the rest of the block.
  if (known && known->released.bytes != 0 && (bytes == 0 || !parts_.debug.checker)) {
    bytes = known->released.bytes;
  }
  if (auto& checker = parts_.debug.checker) {
    attempt("check a free", [&] {
      known ? checker->note_free(known->for_checker(), bytes)
            : checker->reject_free(pointer, bytes);
    });
    if (!known) return;
  }
  BlockRecord& record = known ? *known : known.emplace(BlockRecord{.pointer = pointer});
  if (record.bytes == 0) {
    if (bytes == 0) {
      // The block's streams stay declared, in case it is freed again with its size.
      if (record.is_special()) attempt("keep a block's record", [&] { parts_.blocks.put(record); });
      return log(Level::error, "could not free the block at ", pointer,
                 ": its size was given as 0");
    }
    record.bytes = bytes;
    record.underlying = {pointer, bytes};
    if (root().debug.checker) {
      // This is a budget. Its parent reports a wrong free, and knows what is really freed.
      attempt("look a block up",
              [&] { record.bytes = root().blocks.find(pointer).value_or(BlockRecord{}).bytes; });
      if (record.bytes == 0) return parts_.strategy.deallocate(record.underlying, stream);
    }
  }
  uncount_and_free(record, stream, other);
}

void RequestPath::uncount_and_free(BlockRecord& record, StreamRef stream,
                                   const OtherUse* other) noexcept {
  const bool is_plain =
      other == nullptr && !record.is_special() && allows_fast_path(stream, Checked::no);
  if (is_plain || !parts_.strategy.is_budget()) parts_.live.remove(record.bytes);
  if (record.label != nullptr) parts_.labels.remove(*record.label, record.bytes);
  if (tracer_ != nullptr) tracer_->write("free", record.pointer, record.bytes, stream);
  if (is_plain) return parts_.strategy.deallocate(record.underlying, stream);
  BuiltinAllocator* builtin = parts_.debug.touches_blocks() ? nullptr : parts_.strategy.builtin();
  if (other != nullptr && other->origin && builtin != nullptr && !record.is_special() &&
      builtin->deallocate_unused(record.underlying, *other->origin)) {
    return;
  }
  parts_.deferred_frees.free(std::move(record), stream, other != nullptr ? *other : OtherUse());
  DeferredFrees::collect_everywhere();
}

void RequestPath::forget_thread_of(void* pointer) {
  parts_.blocks.edit(pointer, [](BlockRecord& record) { record.per_thread_key.reset(); });
}

void* RequestPath::allocate_for_every_stream(std::size_t bytes, std::size_t alignment) {
  StrategyCalls& strategy = parts_.strategy;
  const Stream& stream = strategy.side_stream();
  void* pointer = allocate(bytes, stream, alignment);
  Rollback rollback([&] { deallocate(pointer, bytes, stream); });
  parts_.debug.touches_blocks() ? stream.synchronize() : strategy.wait_for_side_stream();
  rollback.commit();
  return pointer;
}

void* RequestPath::allocate_driver_block(std::size_t bytes) {
  const bool is_touched = parts_.debug.touches_blocks();
  const StreamRef stream = is_touched ? parts_.strategy.side_stream() : StreamRef(CU_STREAM_LEGACY);
  prepare(stream);
  const std::size_t padding = parts_.debug.checker ? texture_alignment + Checker::guard_bytes : 0;
  BlockRecord record{.bytes = bytes, .underlying = {nullptr, bytes + padding}};
  record.label = current_label();
  record.is_driver_block = true;
  obtain_block(record, texture_alignment, stream, is_touched);
  if (tracer_ != nullptr) {
    tracer_->write("allocate", record.pointer, bytes, CU_STREAM_LEGACY, record.label.get());
  }
  return record.pointer;
}

void RequestPath::deallocate_driver_block(StrategyBlock block, CUstream stream) noexcept {
  if (parts_.debug.checker) {
    if (stream != nullptr)
      attempt("wait for a block's users", [&] { wait_for_stream(epoch_, stream); });
    return deallocate_slowly(block.pointer, block.bytes, parts_.strategy.side_stream());
  }
  forget_label(block.pointer);
  parts_.live.remove(block.bytes);
  if (tracer_ != nullptr) tracer_->write("free", block.pointer, block.bytes, CU_STREAM_LEGACY);
  DriverBlocks& blocks = parts_.strategy.driver_blocks();
  stream != nullptr ? blocks.release(block.pointer, stream)
                    : void(blocks.deallocate(block.pointer));
}

// PyTorch's own allocator counts the blocks in it, and makes room itself.
void* RequestPath::allocate_segment(std::size_t bytes) {
  StrategyCalls& strategy = parts_.strategy;
  const ZoneScope segments({.region = segments_region, .is_spilled = current_zone().is_spilled});
  void* pointer = strategy.allocate(bytes, strategy.side_stream());
  if (pointer == nullptr) throw OutOfMemory(bytes, "there is no memory for a segment");
  return pointer;
}

// Other processes may have it open.
void RequestPath::deallocate_segment(StrategyBlock block) noexcept {
  BlockRecord record = parts_.blocks.remove(block.pointer).value_or(BlockRecord{block.pointer});
  record.bytes = block.bytes;
  record.underlying = block;
  attempt("wait for the GPUs that can reach a segment", [&] { wait_for_peers(device_); });
  parts_.deferred_frees.free(std::move(record), parts_.strategy.side_stream_or_legacy(), {});
}

// Once the block is passed on, another thread may give its address a new record.
void RequestPath::forget_label(const void* pointer) noexcept {
  if (!parts_.blocks.may_have(pointer)) return;
  const std::optional<BlockRecord> record = parts_.blocks.remove(pointer);
  if (record && record->label != nullptr) parts_.labels.remove(*record->label, record->bytes);
}

bool RequestPath::has_at_most_a_label(const void* pointer) const noexcept {
  if (parts_.debug.any()) return false;
  if (!parts_.blocks.may_have(pointer)) return true;
  const std::optional<BlockRecord> record = parts_.blocks.find(pointer);
  return !record || !record->is_special();
}

bool RequestPath::can_hold_back(const void* pointer) const noexcept {
  const StrategyTraits& traits = parts_.strategy.traits();
  if (!has_at_most_a_label(pointer)) return false;
  return traits.parent != nullptr ? traits.parent->requests.can_hold_back(pointer)
                                  : traits.most_kept_bytes != 0;
}

void RequestPath::deallocate_from_every_stream(StrategyBlock block, DeviceWait wait) noexcept {
  StrategyCalls& strategy = parts_.strategy;
  const StreamRef stream = strategy.side_stream_or_legacy();
  const bool is_plain = has_at_most_a_label(block.pointer);
  if (is_plain) forget_label(block.pointer);
  if (AllocatorCore* parent = strategy.traits().parent; is_plain && parent != nullptr) {
    // Held back here, the block would be out of reach when the parent runs short.
    parts_.live.remove(block.bytes);
    return parent->requests.deallocate_from_every_stream(block, wait);
  }
  if (is_plain && wait != DeviceWait::now && strategy.traits().most_kept_bytes != 0 &&
      parts_.batched_frees.add(block)) {
    parts_.live.remove(block.bytes);
    if (wait == DeviceWait::if_batch_is_full) parts_.batched_frees.flush_if_full();
    return;
  }
  if (!strategy.epoch().alive()) return deallocate_behind(block, {.is_on_any_stream = true});
  attempt("wait for a block's users", [&] { root().batched_frees.wait_for_device(); });
  deallocate(block.pointer, block.bytes, stream);
}

void RequestPath::flush_full_batch() const noexcept { root().batched_frees.flush_if_full(); }

void RequestPath::use_on(void* pointer, const Stream& stream) {
  if (pointer == nullptr || stream.device().is_host()) return;
  parts_.strategy.epoch().require("allocator");
  if (parts_.debug.checker && !parts_.blocks.find(pointer)) {
    throw InvalidArgument("use_on was given a pointer that is not a live block of this allocator");
  }
  // The freeing thread cannot name this thread's default stream, but the legacy one waits for it.
  const Stream user =
      stream.get() == CU_STREAM_PER_THREAD ? Stream::legacy(stream.device()) : stream;
  parts_.blocks.edit(pointer, [&](BlockRecord& record) {
    if (std::ranges::count(record.other_streams, user) == 0) record.other_streams.push_back(user);
  });
}

}  // namespace quarry::detail
