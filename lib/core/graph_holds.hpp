#pragma once

#include <atomic>
#include <cstdint>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <tuple>
#include <vector>

#include <quarry/allocator.hpp>

#include "core/ledger.hpp"
#include "platform/stream_state.hpp"

namespace quarry::detail {

/// Raised, on one of CUDA's threads, when a graph that holds memory is gone. That thread may not
/// call CUDA, so the next call on any allocator collects the memory.
inline std::atomic<bool> a_graph_has_gone{false};

/// One graph capture, and whether the graph and all its executables are gone.
struct Capture {
  std::uint64_t id = 0;
  std::atomic<bool> gone{false};
};

/// A block that its user has freed, and everything that must be over before its strategy has it.
struct Hold {
  Entry entry;
  std::vector<std::shared_ptr<const Capture>> graphs{};
  std::vector<std::shared_ptr<const Fence>> fences{};
  std::vector<std::shared_ptr<StreamState>> states{};  ///< Those that could not be fenced yet.
  bool needs_drain = false;                            ///< A bare stream could not be fenced.
};

/// An allocator's freed blocks that graphs may still use. While there are any, it keeps the
/// allocator alive. Thread-safe.
class GraphHolds {
 public:
  /// The capture under way on `stream`.
  [[nodiscard]] std::shared_ptr<const Capture> capture_on(CUstream stream);

  /// Moves `hold` in, unless it throws.
  void add(Hold& hold, std::shared_ptr<Allocator> owner);

  /// Adds a temporary of one capture, which later requests on the same stream may have again.
  void add_reusable(Hold& hold, const StreamState& stream, std::shared_ptr<Allocator> owner);

  /// Takes back such a temporary, of `bytes` or up to twice that.
  [[nodiscard]] std::optional<Extent> reuse(const Capture& capture, const StreamState& stream,
                                            std::size_t bytes);

  /// Removes the holds whose graphs are all gone.
  [[nodiscard]] std::list<Hold> take_ended();

  /// Returns those of `take_ended` that have to wait some more. If nothing is held then, it hands
  /// over the reference that kept the allocator alive.
  [[nodiscard]] std::shared_ptr<Allocator> put_back(std::list<Hold>& holds) noexcept;

  /// Bytes held.
  [[nodiscard]] std::size_t bytes() const;

 private:
  using ReuseKey = std::tuple<std::uint64_t, std::uint64_t, std::size_t>;  // Capture, stream, size.

  mutable std::mutex mutex_;
  std::map<std::uint64_t, std::shared_ptr<const Capture>> captures_;
  std::list<Hold> holds_;
  std::multimap<ReuseKey, std::list<Hold>::iterator> reusable_;
  std::shared_ptr<Allocator> owner_;
};

}  // namespace quarry::detail
