#pragma once

// Checks that are compiled into the library. Those of sizes and shapes throw `InvalidArgument`.

#include <cstddef>

#include <quarry/detail/export.hpp>
#include <quarry/detail/region.hpp>

namespace quarry::detail {

/// `count * each`. Throws if that overflows.
[[nodiscard]] QUARRY_API std::size_t checked_bytes(std::size_t count, std::size_t each);

/// The least multiple of both `element_bytes` and `alignment` that holds `width` elements.
[[nodiscard]] QUARRY_API std::size_t padded_pitch(std::size_t width, std::size_t element_bytes,
                                                  std::size_t alignment);

QUARRY_API void check_pitch(std::size_t pitch, std::size_t least, std::size_t multiple_of);

/// Throws unless the `count` items from `offset` on lie within `size` items.
QUARRY_API void check_range(std::size_t offset, std::size_t count, std::size_t size);

QUARRY_API void check_pointer(const void* data, std::size_t count, std::size_t alignment);

/// Throws unless `bytes` make a whole number of elements.
QUARRY_API void check_whole_elements(std::size_t bytes, std::size_t element_bytes);

QUARRY_API void check_same_count(std::size_t target, std::size_t source, const char* things);

QUARRY_API void check_same_shape(const Region& target, const Region& source,
                                 std::size_t element_bytes);

/// Throws `Unsupported` if work on `stream` would ruin a graph capture, or fail with one.
QUARRY_API void check_takes_work(const Stream& stream);

}  // namespace quarry::detail
