#include "command/trace/trace.hpp"

#include <algorithm>
#include <utility>

namespace quarry::tools {

std::uint32_t TraceBuilder::allocate(std::size_t bytes, std::uint16_t stream,
                                     const std::string& label) {
  ++allocations_;
  if (!label.empty()) {
    const auto [known, is_new] = label_numbers_.try_emplace(label, trace_.labels.size());
    if (is_new) trace_.labels.push_back(label);
    trace_.allocation_labels.resize(allocations_);
    trace_.allocation_labels.back() = known->second;
  }
  if (free_slots_.empty()) {
    free_slots_.push_back(static_cast<std::uint32_t>(blocks_.size()));
    blocks_.emplace_back();
  }
  const std::uint32_t slot = free_slots_.back();
  free_slots_.pop_back();
  append({bytes, slot, stream, Action::allocate});
  live_bytes_ += bytes;
  trace_.peak_live_bytes = std::max(trace_.peak_live_bytes, live_bytes_);
  return slot;
}

void TraceBuilder::free(std::uint32_t slot, std::uint16_t stream) {
  const std::size_t bytes = blocks_[slot].bytes;
  append({bytes, slot, stream, Action::free});
  live_bytes_ -= bytes;
  free_slots_.push_back(slot);
}

Trace TraceBuilder::finish() && {
  for (const TraceEvent& latest : blocks_) {
    if (latest.action == Action::free) continue;
    free(latest.slot, latest.stream);
    ++trace_.closing_frees;
  }
  trace_.slots = blocks_.size();
  trace_.used_streams = trace_.streams - (uses_legacy_stream_ ? 0 : 1);
  return std::move(trace_);
}

void TraceBuilder::append(const TraceEvent& event) {
  blocks_[event.slot] = event;
  trace_.events.push_back(event);
  uses_legacy_stream_ = uses_legacy_stream_ || event.stream == 0;
  trace_.streams = std::max<std::size_t>(trace_.streams, event.stream + 1U);
}

}  // namespace quarry::tools
