#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include <quarry/stream.hpp>

#include "core/label.hpp"
#include "support/arithmetic.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

struct Capture;

/// A block as the strategy handed it out.
struct StrategyBlock {
  void* pointer = nullptr;
  std::size_t bytes = 0;
};

/// A block as the user has it, with what its free must know.
struct BlockRecord {
  void* pointer = nullptr;
  std::size_t bytes = 0;       ///< Zero, as in `underlying`, if `use_on` added the record.
  StrategyBlock underlying{};  ///< Larger if the block is aligned, guarded or reused.
  LabelText label{};
  std::vector<Stream> other_streams{};
  std::shared_ptr<const Capture> capture{};       ///< The one it was allocated in.
  std::optional<std::uint64_t> per_thread_key{};  ///< Which `cudaStreamPerThread` allocated it.
};

/// The records of the few live blocks that need one.
class BlockTable {
 public:
  /// False means that the block has no record. It takes no lock, and true may be wrong.
  [[nodiscard]] bool may_have(const void* pointer) const noexcept {
    return size_.load(std::memory_order_relaxed) != 0 &&
           counts_by_hash_[hash_of(pointer)].load(std::memory_order_relaxed) != 0;
  }

  void add(const BlockRecord& record);

  /// Adds `stream` to the block's `other_streams`, adding a record if there is none.
  void add_stream(void* pointer, const Stream& stream);

  [[nodiscard]] bool has(const void* pointer) const;
  [[nodiscard]] std::optional<BlockRecord> remove(const void* pointer) noexcept;
  [[nodiscard]] std::vector<BlockRecord> records() const;

 private:
  static constexpr unsigned hash_bits = 12;

  static std::size_t hash_of(const void* pointer) noexcept {
    return hash(reinterpret_cast<std::uintptr_t>(pointer)) >> (64 - hash_bits);
  }

  BlockRecord& find_or_add(const BlockRecord& record);

  std::atomic<std::size_t> size_{0};
  std::array<std::atomic<std::uint32_t>, std::size_t{1} << hash_bits> counts_by_hash_{};
  mutable Mutex mutex_;
  std::unordered_map<const void*, BlockRecord> records_;
};

}  // namespace quarry::detail
