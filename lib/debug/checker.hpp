#pragma once

#include <cstddef>
#include <mutex>
#include <unordered_map>
#include <vector>

#include <quarry/allocator.hpp>

#include "accounting/label.hpp"
#include "debug/wrapped_blocks.hpp"
#include "platform/epoch.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// A block as its user knows it.
struct CheckedBlock {
  void* pointer = nullptr;
  std::size_t bytes = 0;
  LabelText label{};
};

/// The `check` option: guards blocks, and reports what users do wrong with them. Thread-safe.
class Checker {
 public:
  /// The size of the guard on either side of each block.
  static constexpr std::size_t guard_bytes = default_alignment;

  explicit Checker(const Epoch& epoch) noexcept : epoch_(epoch) {}

  void set_handler(Allocator::MisuseHandler handler);

  /// Writes the guards of a new block.
  void guard(const CheckedBlock& block, CUstream stream);

  /// Waits for `stream`, and reports a guard that was written to.
  void inspect(const CheckedBlock& block, CUstream stream) const;

  /// Reports a free that names the wrong size, and remembers the block to detect a double free.
  void note_free(const CheckedBlock& block, std::size_t named_bytes);

  /// Reports the free of a pointer that is not live.
  void reject_free(void* pointer, std::size_t named_bytes) const;

  /// Reports the blocks that are still live at the end, but for those that a wrapper took.
  void report_leaks(std::vector<CheckedBlock> live) const;

 private:
  void report(Misuse::Kind kind, const CheckedBlock& block, std::string_view what) const;

  Epoch epoch_;
  unsigned made_after_forks_ = fork_count;
  WrappedBlocks wrapped_;  // Their leaks are for the wrapper's checker to report.
  mutable Mutex mutex_;
  Allocator::MisuseHandler handler_;
  // The latest frees. When the newer map is full, the older is forgotten.
  std::unordered_map<const void*, CheckedBlock> freed_;
  std::unordered_map<const void*, CheckedBlock> freed_earlier_;
};

/// The `poison` option: sets every byte of a new block to 0xFF, which is NaN or -1.
void poison(const Epoch& epoch, const CheckedBlock& block, CUstream stream);

}  // namespace quarry::detail
