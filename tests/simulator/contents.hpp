#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <vector>

namespace quarry::sim {

using Bytes = std::vector<std::uint8_t>;

/// The bytes of a piece of memory, kept as runs of repeating patterns, so that gigabytes cost
/// nothing to hold, fill or compare.
class Contents {
 public:
  /// `size` bytes that repeat `pattern`.
  Contents(std::size_t size, Bytes pattern);

  /// Memory that nothing has written yet. It is not zero, which code could come to rely on.
  explicit Contents(std::size_t size) : Contents(size, {0x6B}) {}

  /// Overwrites `size` bytes at `offset` with those of `source` at `source_offset`.
  void assign(std::size_t offset, const Contents& source, std::size_t source_offset,
              std::size_t size);

  /// Copies all of it to host memory.
  void read(std::uint8_t* destination) const;

  /// Whether all of it is copies of `pattern`.
  [[nodiscard]] bool repeats(std::span<const std::uint8_t> pattern) const;

  [[nodiscard]] std::size_t size() const { return size_; }

 private:
  struct Run {
    std::shared_ptr<const Bytes> pattern;
    std::size_t phase = 0;

    [[nodiscard]] std::uint8_t at(std::size_t index) const {
      return (*pattern)[(phase + index) % pattern->size()];
    }
  };
  using Runs = std::map<std::size_t, Run>;

  /// The run that holds `offset`, as if it began there.
  [[nodiscard]] Run run_from(std::size_t offset) const;
  [[nodiscard]] std::size_t length(Runs::const_iterator run) const;

  std::size_t size_;
  Runs runs_;  // By offset. Each lasts until the next.
};

}  // namespace quarry::sim
