// `check`, `poison` and `trace` in QUARRY_ALLOCATOR, which cover every allocator of the process.

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"
#include "harness/wrapper.hpp"

namespace quarry::test {
namespace {

using ::testing::ElementsAre;

class EnvironmentOptions : public OnEachDevice {
 protected:
  static std::shared_ptr<Allocator> pool() { return make_allocator(device(), "pool"); }

  /// An allocator from each way of making one.
  static std::vector<std::shared_ptr<Allocator>> allocators() {
    return {default_allocator(device()), pool(), make_allocator(device(), "direct"),
            std::make_shared<Wrapper>(pool()),
            std::make_shared<Wrapper>(make_budget(std::make_shared<Wrapper>(pool()), 1_GiB))};
  }

  static void use(Allocator& allocator, std::size_t bytes) {
    allocator.deallocate(allocator.allocate(bytes, nullptr), bytes, nullptr);
  }
};
QUARRY_RUN_ON_EACH_DEVICE(EnvironmentOptions);

std::string path_of(const std::string& name) {
  return ::testing::TempDir() + "quarry-" + name + std::to_string(getpid()) + ".csv";
}

/// Removes a trace, and returns its requests, such as "allocate 100".
std::vector<std::string> take_requests(const std::string& path) {
  std::vector<std::string> requests;
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::array<std::string, 5> cells;
    std::istringstream row(line);
    for (std::string& cell : cells) std::getline(row, cell, ',');
    if (cells[3].starts_with("0x") && cells[4] != "0")
      requests.push_back(cells[2] + ' ' + cells[4]);
  }
  std::filesystem::remove(path);
  return requests;
}

TEST_P(EnvironmentOptions, TraceEachRequestOfEveryAllocatorOnce) {
  in_child([] {
    setenv("QUARRY_ALLOCATOR", ("pool:check,trace=" + path_of("all")).c_str(), 1);
    std::vector<std::string> expected;
    std::vector<std::shared_ptr<Allocator>> all = allocators();
    all.push_back(make_budget(pool(), 1_GiB));
    all.push_back(make_allocator(device(), "pool:trace=" + path_of("all")));
    for (const auto& allocator : all) {
      const std::size_t bytes = 1000 + expected.size();
      use(*allocator, bytes);
      for (const char* action : {"allocate ", "free "}) {
        expected.push_back(action + std::to_string(bytes));
      }
    }
    EXPECT_EQ(take_requests(path_of("all")), expected);
  });
}

TEST_P(EnvironmentOptions, TraceAWrappedAllocatorsOwnRequestsAndLeaveItItsOwnTrace) {
  in_child([] {
    setenv("QUARRY_ALLOCATOR", ("pool:trace=" + path_of("all")).c_str(), 1);
    const auto inner = make_allocator(device(), "pool:trace=" + path_of("own"));
    use(*std::make_shared<Wrapper>(inner), 1);
    use(*inner, 2);
    for (const char* name : {"all", "own"}) {
      EXPECT_THAT(take_requests(path_of(name)),
                  ElementsAre("allocate 1", "free 1", "allocate 2", "free 2"));
    }
  });
}

TEST_P(EnvironmentOptions, CheckAndPoisonEveryAllocator) {
  in_child([] {
    setenv("QUARRY_ALLOCATOR", "pool:check,poison", 1);
    const Context ctx = Context::create(device());
    for (const auto& allocator : allocators()) {
      std::vector<Misuse::Kind> found;
      allocator->set_misuse_handler([&](const Misuse& misuse) { found.push_back(misuse.kind); });
      ctx.set_allocator(allocator);
      EXPECT_THAT(ctx.allocate<int>(2).to_host(), ElementsAre(-1, -1));
      allocator->deallocate(allocator->allocate(100, nullptr), 99, nullptr);
      EXPECT_THAT(found, ElementsAre(Misuse::Kind::wrong_size));
    }
  });
}

TEST_P(EnvironmentOptions, ReportAWrappersLeakOnce) {
  in_child([] {
    setenv("QUARRY_ALLOCATOR", "pool:check", 1);
    std::vector<std::size_t> leaks;
    auto wrapper = std::make_shared<Wrapper>(pool());
    wrapper->set_misuse_handler([&](const Misuse& misuse) { leaks.push_back(misuse.bytes); });
    std::ignore = wrapper->allocate(100, nullptr);
    wrapper.reset();
    EXPECT_THAT(leaks, ElementsAre(100));
  });
}

TEST_P(EnvironmentOptions, YieldToASpecThatTurnsThemOff) {
  in_child([] {
    setenv("QUARRY_ALLOCATOR", "pool:check", 1);
    for (const std::string name : {"pool", "direct"}) {
      EXPECT_THROW(make_allocator(device(), name + ":check=off")->set_misuse_handler({}),
                   InvalidArgument);
    }
  });
}

TEST_P(EnvironmentOptions, ThatAreMisspeltFailAnAllocatorWithItsOwnSpecToo) {
  in_child([] {
    setenv("QUARRY_ALLOCATOR", "pool:chek", 1);
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(device(), "direct")),
                HasSubstr("QUARRY_ALLOCATOR: unknown option"));
  });
}

}  // namespace
}  // namespace quarry::test
