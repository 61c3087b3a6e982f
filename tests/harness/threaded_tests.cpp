#include "harness/threaded_tests.hpp"

// A sanitizer has a `pthread_create` of its own.
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)

#include <dlfcn.h>
#include <gtest/gtest.h>
#include <pthread.h>

#include <cstdlib>
#include <fstream>
#include <string>

#include <quarry/staging.hpp>

/// Takes the place of the C library's function, for Quarry's own threads too.
extern "C" int pthread_create(pthread_t* thread, const pthread_attr_t* attributes,
                              void* (*start)(void*), void* argument) noexcept {
  static const auto original =
      reinterpret_cast<decltype(&pthread_create)>(dlsym(RTLD_NEXT, "pthread_create"));
  quarry::test::test_has_threads = true;
  return original(thread, attributes, start, argument);
}

namespace quarry::test {
namespace {

class ListThreadedTests : public ::testing::EmptyTestEventListener {
  void OnTestEnd(const ::testing::TestInfo& test) override {
    const char* const file = std::getenv("QUARRY_THREADED_TESTS");
    if (!test_has_threads.exchange(false) || file == nullptr) return;
    // One write, since other processes add to the same file.
    std::ofstream(file, std::ios::app)
        << std::string(test.test_suite_name()) + '.' + test.name() + '\n';
    // This ends the threads that help with copies, so that the next test to use them starts them.
    set_staging_options(staging_options());
  }
};

[[maybe_unused]] const bool installed = [] {
  pthread_atfork([] { test_has_threads = true; }, nullptr, nullptr);
  ::testing::UnitTest::GetInstance()->listeners().Append(new ListThreadedTests);
  return true;
}();

}  // namespace
}  // namespace quarry::test

#endif
