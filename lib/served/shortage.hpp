#pragma once

// What a program's call does when the GPU is full. Natively the memory that Quarry has cached would
// be free, and the call would not wait. So it waits only for freed memory that work may still use.

#include <quarry/detail/raw_record.hpp>

#include "served/gpus.hpp"

namespace quarry::detail::served {

/// As `add_raw_block`, for `cudaMalloc` or `cudaMallocAsync`.
[[nodiscard]] void* add_served_block(ServedGpu& gpu, RawRecord& record);

/// As `ServedCalls::make_room`. It waits for other GPUs only if the current one had no cache.
bool make_room(int retries);

}  // namespace quarry::detail::served
