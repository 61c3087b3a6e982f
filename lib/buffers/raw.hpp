#pragma once

#include <cstddef>
#include <memory>
#include <optional>

#include <quarry/detail/binding.hpp>

namespace quarry::detail {

/// Both forms of `quarry::allocate_raw`: with no stream, the block is for every stream.
[[nodiscard]] void* allocate_raw(std::shared_ptr<const Binding> binding, std::size_t bytes,
                                 std::size_t alignment, std::optional<StreamRef> stream);

/// Like `free_raw_later`, but leaves even a full batch for `RequestPath::flush_full_batch`.
bool free_raw_without_waiting(const void* pointer) noexcept;

/// Frees the device's raw blocks that a reset has invalidated. Its next `allocate_raw` does so too.
void free_blocks_lost_in_reset(Device device);

}  // namespace quarry::detail
