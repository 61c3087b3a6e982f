#pragma once

// A header that needs C++20 declares nothing without it, so that this is the only error.
#if __cplusplus >= 202002L
#define QUARRY_DETAIL_HAS_CPP20
#else
#error \
    "This Quarry header needs C++20. C++17 can use device.hpp, stream.hpp, event.hpp, allocator.hpp, strategy.hpp and raw.hpp."
#endif
