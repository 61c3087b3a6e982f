#pragma once

#include <memory>
#include <vector>

#include <quarry/context.hpp>

namespace quarry::detail {

/// The standard context of `device`, for C, PyTorch or CuPy to allocate from.
///
/// A framework turns peer access on with `cudaDeviceEnablePeerAccess`, which does nothing for a
/// pool's memory and which Quarry cannot see. So the allocators that serve frameworks are opened to
/// each other's GPUs here.
[[nodiscard]] Context framework_context(Device device);

/// The allocators that have served a framework and still exist, swapped out or not.
[[nodiscard]] std::vector<std::shared_ptr<Allocator>> framework_allocators();

}  // namespace quarry::detail
