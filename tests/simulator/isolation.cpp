#include <gtest/gtest.h>

#include <string>

#include "simulator/model.hpp"

namespace quarry::sim {
namespace {

/// Turns violations into failures of the running test, and tidies the machine between tests. A
/// child process gets no test events, so a violation there ends it.
class ResetBetweenTests : public ::testing::EmptyTestEventListener {
  void OnTestStart(const ::testing::TestInfo& /*test*/) override {
    const Lock lock;
    machine().calls.clear();
    machine().fail_test = fail_test;
    violations = 0;
  }

  void OnTestEnd(const ::testing::TestInfo& /*test*/) override {
    finish_work();
    const Lock lock("the end of the test");
    Machine& m = machine();
    while (!m.capturing.empty()) {
      report("a capture is still open");
      leave_capture(*m.capturing.front()->position.capture);
    }
    for (Gpu& gpu : m.gpus) gpu.foreign_bytes = 0;
    this_thread() = {.id = this_thread().id};
    m.fail_test = nullptr;
  }

  static void fail_test(const std::string& violation) {
    // One fault in a loop would otherwise bury the output.
    if (++violations <= 5) ADD_FAILURE() << "simulated CUDA: " << violation;
  }

  static inline int violations = 0;
};

[[maybe_unused]] const bool installed = [] {
  ::testing::UnitTest::GetInstance()->listeners().Append(new ResetBetweenTests);
  return true;
}();

}  // namespace
}  // namespace quarry::sim
