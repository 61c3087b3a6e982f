#pragma once

#include <quarry/allocator.hpp>

namespace quarry::detail {

/// Tells `quarry run --summary` an allocator's peaks, before they are lowered or lost. It does
/// nothing in a process that is not under that command.
void note_peaks(Allocator& allocator) noexcept;

}  // namespace quarry::detail
