#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>

#include <quarry/detail/binding.hpp>

#include "history.hpp"

namespace quarry::torch {

/// A block that Quarry has given to PyTorch.
struct Block {
  std::size_t size = 0;
  std::size_t requested = 0;
  std::shared_ptr<const detail::Binding> binding;
  const Stream* stream = nullptr;
  StackTrace stack_trace;

  [[nodiscard]] c10::DeviceIndex device() const noexcept {
    return static_cast<c10::DeviceIndex>(stream->device().ordinal());
  }

  /// The stream's handle as PyTorch has it, which is null for the default stream.
  [[nodiscard]] cudaStream_t handle() const noexcept {
    return stream->get() == cudaStreamLegacy ? nullptr : stream->get();
  }
};

/// Finds a block by its address. Thread-safe: it is split, so that threads seldom share a lock.
class Blocks {
 public:
  void add(void* pointer, Block block) {
    Shard& shard = shard_of(pointer);
    const std::scoped_lock lock(shard.mutex);
    shard.blocks.emplace(pointer, std::move(block));
  }

  [[nodiscard]] std::optional<Block> remove(const void* pointer) {
    Shard& shard = shard_of(pointer);
    const std::scoped_lock lock(shard.mutex);
    const auto found = shard.blocks.find(pointer);
    if (found == shard.blocks.end()) return std::nullopt;
    std::optional<Block> block(std::move(found->second));
    shard.blocks.erase(found);
    return block;
  }

  [[nodiscard]] std::optional<Block> find(const void* pointer) {
    Shard& shard = shard_of(pointer);
    const std::scoped_lock lock(shard.mutex);
    const auto found = shard.blocks.find(pointer);
    return found != shard.blocks.end() ? std::optional(found->second) : std::nullopt;
  }

  template <class Visit>
  void for_each(const Visit& visit) {
    for (Shard& shard : shards_) {
      const std::scoped_lock lock(shard.mutex);
      for (const auto& [pointer, block] : shard.blocks) visit(pointer, block);
    }
  }

 private:
  struct alignas(128) Shard {
    std::mutex mutex;
    ska::flat_hash_map<const void*, Block> blocks;
  };

  Shard& shard_of(const void* pointer) noexcept {
    return shards_[reinterpret_cast<std::uintptr_t>(pointer) / 512 % shards_.size()];
  }

  std::array<Shard, 61> shards_;
};

}  // namespace quarry::torch
