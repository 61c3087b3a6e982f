#include "requests/capture_order.hpp"

#include <algorithm>
#include <functional>
#include <mutex>
#include <utility>

namespace quarry::detail {

void GraphPoint::wait_for(const GraphPoint& other) {
  finished_.resize(std::max(finished_.size(), other.finished_.size()));
  for (std::size_t chain = 0; chain < other.finished_.size(); ++chain) {
    finished_[chain] = std::max(finished_[chain], other.finished_[chain]);
  }
}

// A point's last count is never zero, so it is behind no point that has more chains.
bool GraphPoint::is_behind(const GraphPoint& other) const noexcept {
  return other.finished_.size() <= finished_.size() &&
         std::equal(other.finished_.begin(), other.finished_.end(), finished_.begin(),
                    std::less_equal());
}

GraphPoint CaptureOrder::point_of(CUstream stream, Edges edges) {
  const GraphNodes latest = capture_dependencies(stream, edges);
  const std::scoped_lock lock(mutex_);
  const auto is_new = [&](CUgraphNode node) { return !ends_of_nodes_.contains(node); };
  // A graph can be too deep for recursion.
  for (GraphNodes stack = latest; !stack.empty();) {
    CUgraphNode node = stack.back();
    if (!is_new(node)) {
      stack.pop_back();
    } else if (const GraphNodes before = finished_before(node);
               std::ranges::any_of(before, is_new)) {
      stack.insert(stack.end(), before.begin(), before.end());
    } else {
      add(node, behind(before));
    }
  }
  return behind(latest);
}

GraphPoint CaptureOrder::behind(const GraphNodes& nodes) const {
  GraphPoint point;
  for (CUgraphNode node : nodes) point.wait_for(ends_of_nodes_.at(node));
  return point;
}

// The node starts at `point`. It extends a chain that has finished by then, or else begins one.
void CaptureOrder::add(CUgraphNode node, GraphPoint point) {
  std::vector<std::uint32_t>& finished = point.finished_;
  std::size_t chain = 0;
  while (chain < finished.size() && finished[chain] != chain_lengths_[chain]) ++chain;
  if (chain == finished.size()) {
    chain = chain_lengths_.size();
    finished.resize(chain + 1);
    chain_lengths_.push_back(0);
  }
  const std::uint32_t length = ++finished[chain];
  ends_of_nodes_.emplace(node, std::move(point));
  chain_lengths_[chain] = length;
}

}  // namespace quarry::detail
