#pragma once

#include <atomic>

namespace quarry::test {

/// Whether the running test has started a thread, or a process that may have. If
/// QUARRY_THREADED_TESTS names a file, the simulated program adds a line to it for each such test.
/// ThreadSanitizer, which is slow, then runs only those.
inline std::atomic<bool> test_has_threads = false;

}  // namespace quarry::test
