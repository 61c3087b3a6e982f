#pragma once

#include <cstddef>
#include <memory>

#include <quarry/allocator.hpp>
#include <quarry/detail/export.hpp>
#include <quarry/stream.hpp>

namespace quarry {

namespace detail {
class GraphSegments;
}

/// Lets CUDA graphs that never run at the same time share the memory of their temporaries.
///
/// A temporary is a block that is allocated and freed in one capture. The graphs may run in any
/// order, and any number of times. Copies of a pool are the same pool, and it is thread-safe.
///
/// A block that outlives its capture goes to no later graph while it is live. But it may lie where
/// an earlier one has its temporaries, and then keeps its contents only until that graph runs. So
/// allocate what must last, and what the host writes for a graph to read, before `add_capture`.
class QUARRY_API GraphPool {
 public:
  /// A pool for the blocks that graphs take from `allocator` and from its budgets. It holds no
  /// memory itself: each piece goes back once the graphs and blocks that use it are gone.
  ///
  /// A graph's addresses cannot change, so a block that is larger than every idle piece needs new
  /// memory. To avoid that, capture the largest graph first, or give its need as `expected_bytes`,
  /// which the pool then takes as its first large piece.
  explicit GraphPool(std::shared_ptr<Allocator> allocator, std::size_t expected_bytes = 0);

  /// \{
  /// A move is a copy too, so that no pool is ever empty.
  GraphPool(const GraphPool&) noexcept = default;
  GraphPool& operator=(const GraphPool&) noexcept = default;
  /// \}

  /// Puts the graph that `stream` is being captured into in the pool, with all its branches. What
  /// it allocates from now on comes from the shared memory. A second call changes nothing.
  ///
  /// Throws `InvalidArgument` if the stream is not being captured, if that capture has been
  /// invalidated, or if its graph is in another pool of the same allocator.
  void add_capture(StreamRef stream) const;

 private:
  std::shared_ptr<Allocator> allocator_;
  std::shared_ptr<detail::GraphSegments> segments_;
};

}  // namespace quarry
