#pragma once

#include <cstddef>
#include <string>

#include <quarry/allocator.hpp>

namespace quarry::detail {

/// Says what was asked of `allocator`, where its memory is, and what the user can do. `cause` is
/// the message of the allocator under it that refused, if one did.
[[nodiscard]] std::string out_of_memory_message(Allocator& allocator, std::size_t requested,
                                                const std::string& cause);

}  // namespace quarry::detail
