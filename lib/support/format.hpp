#pragma once

// spdlog and its fmt are compiled in from their headers, so that the library does not depend on
// them at run time. That costs a second for each file, so include this only in .cpp files.
#undef SPDLOG_COMPILED_LIB
#undef SPDLOG_SHARED_LIB
#undef FMT_SHARED
#define FMT_HEADER_ONLY
#include <spdlog/fmt/fmt.h>
