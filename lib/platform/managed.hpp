#pragma once

#include <cstddef>

#include <quarry/device.hpp>

#include "platform/driver.hpp"

namespace quarry::detail {

/// Starts moving managed memory to `destination`, on a running `stream` of the current GPU `owner`.
/// Does nothing where CUDA cannot.
void prefetch_managed(const void* pointer, std::size_t bytes, Device owner, Device destination,
                      CUstream stream);

}  // namespace quarry::detail
