#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <string>

namespace quarry::test {

/// Runs `body` in a new process, in which neither CUDA nor Quarry has been used, and expects its
/// assertions to hold, a normal exit with status 0, and standard error to match `output`.
///
/// The child starts the test afresh, so make this the test's only statement after any skip.
void in_child(const std::function<void()>& body,
              const ::testing::Matcher<const std::string&>& output = std::string());

/// Whether this process was started by `in_child`.
[[nodiscard]] bool is_child();

}  // namespace quarry::test
