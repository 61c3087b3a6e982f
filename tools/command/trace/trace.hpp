#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

namespace quarry::tools {

enum class Action : std::uint8_t { allocate, free };

/// One call on an allocator, in a form that costs next to nothing to play back.
struct TraceEvent {
  std::size_t bytes;
  std::uint32_t slot;    ///< Where the pointer is kept while the block lives. Slots are reused.
  std::uint16_t stream;  ///< 0 is the legacy default stream; the rest are numbered as they appear.
  Action action;
};

/// A sequence of calls that leaves nothing allocated, and so can be played again and again.
struct Trace {
  std::vector<TraceEvent> events;
  std::size_t closing_frees = 0;  ///< How many events were added at the end to free what was left.
  std::size_t slots = 0;          ///< The most blocks live at once.
  std::size_t streams = 1;        ///< The legacy stream is counted even if no event is on it.
  std::size_t used_streams = 0;
  std::vector<std::string> stream_names;  ///< As a log spells them, if the trace is from one.
  std::vector<std::string> labels{""};    ///< The first is that of the blocks that have none.
  /// An index into `labels` for each allocation, in order, up to the last that has a label.
  std::vector<std::uint32_t> allocation_labels;
  std::size_t peak_live_bytes = 0;
  std::vector<std::string> warnings;  ///< What had to be skipped or repaired in a log.

  [[nodiscard]] std::size_t logged_events() const { return events.size() - closing_frees; }
};

/// Puts a `Trace` together, call by call.
class TraceBuilder {
 public:
  /// Returns the new block's slot. `bytes` is not zero.
  std::uint32_t allocate(std::size_t bytes, std::uint16_t stream, const std::string& label = "");

  void free(std::uint32_t slot, std::uint16_t stream);

  /// The event that allocated the live block in `slot`.
  [[nodiscard]] const TraceEvent& block(std::uint32_t slot) const { return blocks_[slot]; }

  [[nodiscard]] std::size_t live_bytes() const { return live_bytes_; }

  [[nodiscard]] std::size_t peak_bytes() const { return trace_.peak_live_bytes; }

  /// Frees what is still live, each block on the stream that allocated it.
  [[nodiscard]] Trace finish() &&;

 private:
  void append(const TraceEvent& event);

  Trace trace_;
  std::vector<TraceEvent> blocks_;  // The latest event of each slot.
  std::vector<std::uint32_t> free_slots_;
  std::unordered_map<std::string, std::uint32_t> label_numbers_;
  std::size_t allocations_ = 0;
  std::size_t live_bytes_ = 0;
  bool uses_legacy_stream_ = false;
};

}  // namespace quarry::tools
