#pragma once

#include <cstddef>

#include <quarry/device.hpp>

namespace quarry::detail {

/// How many bytes Quarry may keep of what a program frees with `cudaFree`, and again with
/// `cudaFreeAsync`. Natively that memory is free for other processes, even if this one is stopped
/// right after the free. So the allowance is small unless the user has set `QUARRY_KEEP_FREED`.
[[nodiscard]] std::size_t idle_allowance(Device device);

}  // namespace quarry::detail
