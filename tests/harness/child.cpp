#include "harness/child.hpp"

#include <gtest/gtest-spi.h>

#include <cstdlib>
#include <iostream>

#include "harness/threaded_tests.hpp"

namespace quarry::test {
namespace {

/// GoogleTest drops a child's failures, so they go to standard error, which the parent shows.
class Reporter : public ::testing::ScopedFakeTestPartResultReporter {
 public:
  Reporter() : ScopedFakeTestPartResultReporter(INTERCEPT_ALL_THREADS, nullptr) {}

  void ReportTestPartResult(const ::testing::TestPartResult& result) override {
    if (!result.failed()) return;
    std::cerr << result;
    std::_Exit(EXIT_FAILURE);
  }
};

[[noreturn]] void run_and_exit(const std::function<void()>& body) {
  {
    const Reporter reporter;
    body();
  }
  std::exit(EXIT_SUCCESS);
}

}  // namespace

void in_child(const std::function<void()>& body,
              const ::testing::Matcher<const std::string&>& output) {
  test_has_threads = true;
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(run_and_exit(body), ::testing::ExitedWithCode(EXIT_SUCCESS), output);
}

bool is_child() { return !GTEST_FLAG_GET(internal_run_death_test).empty(); }

}  // namespace quarry::test
