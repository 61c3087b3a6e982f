#pragma once

#include <cstdint>

#include <quarry/detail/export.hpp>
#include <quarry/device.hpp>

namespace quarry::detail {

enum class MemoryKind : std::uint8_t { pageable, pinned, managed, device };

/// What a block from one of `device`'s allocators is made of. Null counts as the device's own.
[[nodiscard]] QUARRY_API MemoryKind memory_kind(Device device, const void* pointer);

}  // namespace quarry::detail
