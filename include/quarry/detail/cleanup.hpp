#pragma once

#include <quarry/detail/export.hpp>

namespace quarry::detail {

/// Waits until whatever was dropped inside a `cudaLaunchHostFunc` callback has been ended.
QUARRY_API void finish_cleanup() noexcept;

}  // namespace quarry::detail
