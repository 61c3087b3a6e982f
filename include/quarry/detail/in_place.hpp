#pragma once

#include <cstdint>

namespace quarry::detail {

/// When a block changes its size with no room for a second one.
enum class InPlace : std::uint8_t {
  never,
  if_short,  ///< If there is no room for a copy. Its stream must then wait for other streams.
  always,
};

}  // namespace quarry::detail
