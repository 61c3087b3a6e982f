// Each test runs itself again under compute-sanitizer, and reads the report.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <functional>

#include <quarry/quarry.hpp>

#include "harness/work.hpp"

namespace quarry::test {
namespace {

using ::testing::HasSubstr;

// NOLINTBEGIN(concurrency-mt-unsafe, cert-env33-c, bugprone-command-processor)
std::string output_of(const std::string& command) {
  const std::unique_ptr<FILE, Destroy<pclose>> pipe(popen((command + " 2>&1").c_str(), "r"));
  std::string output;
  std::array<char, 4096> piece{};
  while (std::fgets(piece.data(), piece.size(), pipe.get()) != nullptr) output += piece.data();
  return output;
}

bool is_under_sanitizer() { return std::getenv("NVTX_INJECTION64_PATH") != nullptr; }
// NOLINTEND(concurrency-mt-unsafe, cert-env33-c, bugprone-command-processor)

class ComputeSanitizer : public ::testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    QUARRY_NEEDS_GPUS(1);
    if (output_of("command -v compute-sanitizer").empty())
      GTEST_SKIP() << "needs compute-sanitizer";
  }

  /// Has `program` run under the sanitizer on the first of two neighbouring buffers of 4 KiB.
  static std::string report_on(const std::function<void(Context&, Buffer<char>&)>& program) {
    if (is_under_sanitizer()) {
      Context context = Context::create(0);
      context.set_allocator(GetParam());
      Buffer<char> buffer = context.allocate<char>(4096);
      const Buffer<char> neighbour = context.allocate<char>(4096);
      program(context, buffer);
      cudaDeviceSynchronize();
      std::_Exit(0);
    }
    const ::testing::TestInfo& test = *::testing::UnitTest::GetInstance()->current_test_info();
    return output_of("compute-sanitizer --print-limit 1 '" +
                     std::filesystem::read_symlink("/proc/self/exe").string() +
                     "' --gtest_filter=" + test.test_suite_name() + "." + test.name());
  }
};

TEST_P(ComputeSanitizer, FindsNothingWrongWithASoundProgram) {
  EXPECT_THAT(report_on([](Context& context, Buffer<char>& buffer) {
                for (int round = 0; round < 3; ++round) {
                  write(0, context.stream(), {buffer.data(), buffer.size(), 1}, slowly);
                  buffer = context.allocate<char>(1500000);
                }
                context.allocator()->trim();
              }),
              HasSubstr("ERROR SUMMARY: 0 errors"));
}

TEST_P(ComputeSanitizer, ReportsAnOverrunOfAPooledBuffer) {
  EXPECT_THAT(report_on([](Context& context, Buffer<char>& buffer) {
                write(0, context.stream(), {buffer.data(), buffer.size() + 4, 1});
              }),
              HasSubstr("Invalid __global__ write"));
}

TEST_P(ComputeSanitizer, ReportsTheUseOfAPooledBufferAfterItsFree) {
  EXPECT_THAT(report_on([](Context& context, Buffer<char>& buffer) {
                const Pattern stale{buffer.data(), buffer.size(), 1};
                buffer = context.allocate<char>(buffer.size());
                write(0, context.stream(), stale);
              }),
              HasSubstr("Invalid __global__ write"));
}

INSTANTIATE_TEST_SUITE_P(Under, ComputeSanitizer, ::testing::Values("pool", "caching"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace quarry::test
