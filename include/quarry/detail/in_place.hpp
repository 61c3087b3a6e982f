#pragma once

#include <cstdint>

namespace quarry::detail {

/// When a block changes its size with no room for a second one.
enum class InPlace : std::uint8_t {
  never,
  if_short,  ///< Only if there is no room for a copy.
  always,
};

}  // namespace quarry::detail
