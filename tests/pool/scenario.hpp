#pragma once

#include <cstddef>
#include <cstdint>
#include <iosfwd>
#include <optional>

#include <quarry/allocator.hpp>

// Random programs for the search in search_test.cpp. Only the simulated runtime can run them.
namespace quarry::test {

/// A program that allocates under a cap on live bytes, and frees blocks to stay below it.
struct Scenario {
  enum class Sizes : std::uint8_t { log_uniform, two_ends, few, rising, phases, count };
  enum class Frees : std::uint8_t { random, oldest, newest, all_but_few, count };

  /// The same scenario for the same seed.
  static Scenario from(std::uint32_t seed);

  std::uint32_t seed;
  std::size_t cap;  ///< The threads have equal shares of it, and of the streams and requests.
  std::size_t least_bytes;
  std::size_t most_bytes;
  Sizes sizes;
  Frees frees;
  std::size_t streams;
  std::size_t threads;
  std::size_t requests;
  std::size_t turn;      ///< How many requests a stream makes in a row.
  bool frees_elsewhere;  ///< Whether a block is freed on a stream other than its own.
  bool is_busy;          ///< Whether the streams have unfinished work.
  std::optional<std::size_t> limit;

  friend std::ostream& operator<<(std::ostream& out, const Scenario& scenario);
};

/// What a scenario asked for, and did not get.
struct Outcome {
  std::size_t refusals = 0;
  std::size_t requested_bytes = 0;
};

/// Runs the scenario, and frees what is left.
Outcome play(const Scenario& scenario, Allocator& allocator);

}  // namespace quarry::test
