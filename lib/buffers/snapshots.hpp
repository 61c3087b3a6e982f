#pragma once

#include <quarry/detail/region.hpp>

#include "platform/epoch.hpp"

namespace quarry::detail {

/// Queues a copy from pageable memory that is free to change on return, although CUDA may read its
/// source as late as when the stream gets there. It copies from a snapshot, or else waits.
void upload_pageable(const Region& target, const Region& source, Device device, const Epoch& epoch,
                     CUstream stream);

/// Waits for the copies from a device's snapshots, and frees them.
void drop_snapshots(Device device);

}  // namespace quarry::detail
