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

namespace quarry::detail {

struct Capture;

/// A block as the strategy handed it out.
struct Extent {
  void* pointer = nullptr;
  std::size_t bytes = 0;
};

/// A block as the user has it, and all that is out of the ordinary about it.
struct Entry {
  void* pointer = nullptr;
  std::size_t bytes = 0;  ///< Zero, like the extent, if the entry was opened by `use_on`.
  Extent extent{};        ///< Larger than the block where it is aligned, guarded or reused.
  LabelText label{};
  std::vector<Stream> other_streams{};
  std::shared_ptr<const Capture> capture{};       ///< The one it was allocated in.
  std::optional<std::uint64_t> per_thread_key{};  ///< Which `cudaStreamPerThread` allocated it.
};

/// The entries of the few live blocks that need one.
class Ledger {
 public:
  /// False means that the block has no entry. It takes no lock, and is seldom wrong about true.
  [[nodiscard]] bool may_have(const void* pointer) const noexcept {
    return size_.load(std::memory_order_relaxed) != 0 &&
           marks_[mark_of(pointer)].load(std::memory_order_relaxed) != 0;
  }

  void add(const Entry& entry);

  /// Adds `stream` to the block's `other_streams`, opening an entry if there is none.
  void add_stream(void* pointer, const Stream& stream);

  [[nodiscard]] bool has(const void* pointer) const;
  [[nodiscard]] std::optional<Entry> remove(const void* pointer) noexcept;
  [[nodiscard]] std::vector<Entry> entries() const;

 private:
  static constexpr unsigned mark_bits = 12;

  static std::size_t mark_of(const void* pointer) noexcept {
    return (reinterpret_cast<std::uintptr_t>(pointer) * 0x9E3779B97F4A7C15U) >> (64 - mark_bits);
  }

  Entry& open(const Entry& entry);

  std::atomic<std::size_t> size_{0};
  std::array<std::atomic<std::uint32_t>, std::size_t{1} << mark_bits> marks_{};
  mutable std::mutex mutex_;
  std::unordered_map<const void*, Entry> entries_;
};

}  // namespace quarry::detail
