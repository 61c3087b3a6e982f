#pragma once

#include <cstdint>

#include "support/mutex.hpp"

namespace quarry::detail {

/// The seeds for a context's random factories. Thread-safe.
///
/// Until it is restarted, it differs from the other sequences of its process, and from those of
/// forked children and of a job's other ranks. It is still the same in every run.
class SeedSequence {
 public:
  /// From now on the sequence depends on `seed` alone, in every process.
  void restart(std::uint64_t seed) noexcept;

  [[nodiscard]] std::uint64_t next() noexcept;

 private:
  enum class Start : std::uint8_t { none, automatic, given };

  Mutex mutex_;
  Start start_ = Start::none;
  std::uint64_t ancestry_ = 0;  // Of the process that made the automatic start.
  std::uint64_t position_ = 0;
};

}  // namespace quarry::detail
