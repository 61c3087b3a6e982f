#pragma once

#include <random>
#include <string>
#include <vector>

#include <quarry/quarry.hpp>

#include "harness/sizes.hpp"
#include "harness/work.hpp"
#include "pool/model.hpp"

namespace quarry::test {

/// A program whose large requests never repeat, in a pool with little to spare. It queues a write
/// to each block, and a check before its free.
struct Service {
  static constexpr std::size_t cap = 512_MiB;
  static constexpr std::size_t limit = 560_MiB;

  explicit Service(Device device)
      : pool(make_allocator(device, "pool:limit=" + std::to_string(limit))),
        stream(Stream::create(device)) {}

  /// Frees blocks until the next one fits, and returns its size.
  std::size_t make_room() {
    const std::size_t bytes = 8_MiB + (random() % 120_MiB / 4 * 4);
    while (pool->stats().live_bytes + bytes > cap) free(detail::pop_any(blocks, random));
    return bytes;
  }

  std::size_t request() {
    const std::size_t bytes = make_room();
    blocks.push_back({pool->allocate(bytes, stream), bytes, ++serial});
    write(pool->device(), stream, touched(blocks.back()));
    return bytes;
  }

  /// Runs until the pool has all the aliases that it keeps, and so begins to move chunks.
  void warm_up() {
    for (int count = 0; count < 3000; ++count) {
      request();
      stream.synchronize();
    }
  }

  void free_all() {
    while (!blocks.empty()) free(detail::pop_any(blocks, random));
  }

  void free(const Pattern& block) const {
    check(pool->device(), stream, touched(block));
    pool->deallocate(block.pointer, block.bytes, stream);
  }

  /// The host would take minutes over all of each block.
  [[nodiscard]] Pattern touched(const Pattern& block) const {
    if (!pool->device().is_host()) return block;
    return {static_cast<std::byte*>(block.pointer) + block.bytes - 4_KiB, 4_KiB, block.value};
  }

  [[nodiscard]] std::size_t moved_bytes() const { return pool->stats().moved_bytes; }

  std::shared_ptr<Allocator> pool;
  Stream stream;
  std::mt19937 random{7};
  std::vector<Pattern> blocks;
  std::uint32_t serial = 0;
};

}  // namespace quarry::test
