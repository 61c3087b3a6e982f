#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "platform/capture.hpp"
#include "support/mutex.hpp"

namespace quarry::detail {

/// A point in a captured graph: how many nodes of each of its chains have finished by then.
class GraphPoint {
 public:
  /// Moves this point to behind `other` too.
  void wait_for(const GraphPoint& other);

  /// Whether all that has finished at `other` has finished here, in every launch.
  [[nodiscard]] bool is_behind(const GraphPoint& other) const noexcept;

 private:
  friend class CaptureOrder;

  std::vector<std::uint32_t> finished_;
};

/// Tells which work of one capture runs behind which, whatever streams it was queued on.
/// Thread-safe.
///
/// It splits the graph into chains, in which each node runs behind the one before. There are about
/// as many as the graph has branches side by side. Each node is placed once, when it is first seen.
class CaptureOrder {
 public:
  /// The point that `stream` has reached in the capture.
  [[nodiscard]] GraphPoint point_of(CUstream stream, Edges edges);

 private:
  [[nodiscard]] GraphPoint behind(const GraphNodes& nodes) const;
  void add(CUgraphNode node, GraphPoint point);

  Mutex mutex_;
  std::unordered_map<CUgraphNode, GraphPoint> ends_of_nodes_;
  std::vector<std::uint32_t> chain_lengths_;
};

}  // namespace quarry::detail
