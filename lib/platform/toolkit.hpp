#pragma once

// How CUDA 12 and 13 differ for the library. The driver's functions do not: driver.hpp asks for
// each by the version of its signature.

#if __has_include(<nvtx3/nvToolsExtMem.h>)
#define QUARRY_HAS_NVTX_MEMORY  // Not in CUDA 12.
#endif
