#pragma once

#include <memory>
#include <vector>

#include <quarry/allocator.hpp>

namespace quarry::detail {

/// Lists an allocator, so that others can ask it for its cache.
void enrol(std::weak_ptr<Allocator> allocator);

/// Every enrolled allocator that is still alive.
[[nodiscard]] std::vector<std::shared_ptr<Allocator>> census();

}  // namespace quarry::detail
