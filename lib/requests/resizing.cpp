// The requests that change the size of a live block.

#include <algorithm>
#include <limits>

#include <quarry/event.hpp>

#include "platform/capture.hpp"
#include "requests/allocator_core.hpp"
#include "support/log.hpp"

namespace quarry::detail {

InPlace RequestPath::when_to_resize(StrategyBlock block) const {
  BuiltinAllocator* builtin = parts_.strategy.builtin();
  if (builtin == nullptr || parts_.debug.touches_blocks()) return InPlace::never;
  BlockRecord record = parts_.blocks.find(block.pointer).value_or(BlockRecord{});
  const std::vector<Stream> others = std::exchange(record.other_streams, {});
  const auto is_running = [](const Stream& other) {
    const Epoch epoch = StreamAccess::state(other)->epoch();
    return epoch.alive() && mode_of(epoch, other) == StreamMode::running;
  };
  if (record.is_special() || !std::ranges::all_of(others, is_running)) return InPlace::never;
  return std::min(builtin->when_to_resize(block),
                  others.empty() ? InPlace::always : InPlace::if_short);
}

// To the counters and the trace, it is a free and then an allocation.
void* RequestPath::resize(StrategyBlock block, std::size_t bytes, const Stream& stream) {
  prepare(stream);
  require_servable(epoch_, stream);
  if (bytes > largest_request) refuse({.bytes = bytes}, stream, "");
  BlockRecord record = parts_.blocks.find(block.pointer).value_or(BlockRecord{});
  for (const Stream& other : record.other_streams) {
    if (other != stream) stream.wait(Event(other));
  }

  // The old address may be another thread's as soon as the strategy has moved the block.
  std::ignore = parts_.blocks.remove(block.pointer);
  const LabelText label = record.label;
  if (tracer_ != nullptr) tracer_->write("free", block.pointer, block.bytes, stream);
  const AtScopeEnd record_the_result([&] {
    if (tracer_ != nullptr)
      tracer_->write("allocate", block.pointer, block.bytes, stream, label.get());
    if (label == nullptr && record.other_streams.empty()) return;
    const bool is_kept = attempt("keep a block's record", [&] {
      parts_.blocks.put(
          {block.pointer, block.bytes, block, label, std::move(record.other_streams)});
    });
    if (!is_kept && label != nullptr) parts_.labels.remove(*label, block.bytes);
  });

  // Counting is a budget's check.
  const auto change = static_cast<std::int64_t>(bytes - block.bytes);
  const bool counts_first = parts_.strategy.is_budget() && change > 0;
  const auto ask = [&]() -> void* {
    if (counts_first && !parts_.live.add(change)) return nullptr;
    Rollback uncount([&] {
      if (counts_first) parts_.live.change({.bytes = -change, .allocations = -1});
    });
    void* pointer = parts_.strategy.builtin()->resize(block, bytes, stream);
    if (pointer != nullptr) uncount.commit();
    return pointer;
  };
  if (label != nullptr) parts_.labels.enlarge(*label, change);
  Rollback restore_label([&] {
    if (label != nullptr) parts_.labels.enlarge(*label, -change);
  });
  void* pointer = ask();
  if (pointer == nullptr)
    pointer = parts_.recovery.retry(std::max<std::int64_t>(change, 0), bytes, ask);
  if (pointer == nullptr) refuse({.bytes = bytes, .label = label}, stream, "");
  restore_label.commit();
  parts_.live.change(counts_first
                         ? LiveCounter::Change{.frees = 1}
                         : LiveCounter::Change{.bytes = change, .allocations = 1, .frees = 1});
  block = {pointer, bytes};
  return pointer;
}

double RequestPath::room_over_live() const {
  const Allocator& allocator = parts_.strategy.allocator();
  const Stats stats = allocator.stats();
  const auto live = static_cast<double>(std::max<std::size_t>(stats.live_bytes, 1));
  double room = std::numeric_limits<double>::infinity();
  if (const AllocatorCore* parent = parts_.strategy.traits().parent) {
    room = parent->requests.room_over_live() * live;
  } else if (stats.live_bytes > gib) {  // Asking the device takes longer than a small copy.
    room = static_cast<double>(parts_.strategy.memory_device().memory().free_bytes +
                               stats.reserved_bytes) -
           live;
  }
  if (const auto limit = allocator.limit())
    room = std::min(room, static_cast<double>(*limit) - live);
  return std::max(room, 0.0) / live;
}

}  // namespace quarry::detail
