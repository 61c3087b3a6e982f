#pragma once

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

#include <quarry/quarry.hpp>

#include "harness/cuda.hpp"
#include "harness/each_device.hpp"
#include "harness/sizes.hpp"
#include "harness/subjects.hpp"
#include "harness/work.hpp"

namespace quarry::test {

/// The two ways to name a stream to an allocator, which take different paths through it.
enum class Path : std::uint8_t { shared, bare };
inline constexpr std::array both_paths{Path::shared, Path::bare};

inline StreamRef via(Path path, const Stream& stream) {
  return path == Path::shared ? StreamRef(stream) : StreamRef(stream.get());
}

/// A buffer's memory, with a value that no other pattern has.
[[nodiscard]] Pattern fresh_pattern(void* pointer, std::size_t bytes);

template <class T>
[[nodiscard]] Pattern fresh_pattern(const Buffer<T>& buffer) {
  return fresh_pattern(const_cast<T*>(buffer.data()), buffer.size() * sizeof(T));
}

/// The conformance suite. Each test gets a new allocator and a stream. At its end every queued
/// check must have passed, `check` must have found no misuse, and a trim must leave nothing behind.
class Conformance : public ::testing::TestWithParam<Subject> {
 protected:
  void SetUp() override;
  void TearDown() override;

  static const Subject& subject() { return GetParam(); }
  static Device device() { return subject().device; }
  static Stream new_stream() { return Stream::create(device()); }
  const Stream& stream() const { return *stream_; }
  Stats stats() const { return allocator->stats(); }

  /// Replaces the allocator with one that has further `options`.
  void remake(std::string_view options);

  /// A context on `stream()` that uses the allocator.
  Context new_context() const;

  /// Allocates a block, which comes with a value of its own to be filled with.
  Pattern take(std::size_t bytes, StreamRef on) const;
  Pattern take(std::size_t bytes) const { return take(bytes, stream()); }
  void give(const Pattern& block, StreamRef on) const;
  void give(const Pattern& block) const { give(block, stream()); }

  /// Allocates a block, writes it, checks it and frees it.
  void use_briefly(std::size_t bytes, StreamRef on) const;

  /// Whether trimming brings the reserved bytes to zero.
  bool trims_to_nothing() const;

  /// Lets the test end without freeing `block`.
  void allow_leak(const void* block);

  std::shared_ptr<Allocator> allocator;

 private:
  std::function<void()> expect_no_leaks_;
  std::optional<Stream> stream_;
};

/// Tests for every strategy, on GPU 0 and on the host device.
class EveryStrategy : public Conformance {};

/// Tests for every strategy on GPU 0.
class EveryGpuStrategy : public Conformance {};

}  // namespace quarry::test
