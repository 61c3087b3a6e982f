#include <cstdlib>

#include <quarry/quarry.hpp>

#include "harness/child.hpp"
#include "harness/errors.hpp"

namespace quarry::test {
namespace {

void set_variable(const char* level) { setenv("QUARRY_LOG", level, 1); }

void use_quarry() {
  const Context context = Context::create(Device::host());
  context.set_allocator("pool:limit=64MiB");
  std::ignore = context.allocate<int>(1000);
  EXPECT_THROW(std::ignore = context.allocate<int>(100'000'000), OutOfMemory);
}

TEST(Log, IsSilentByDefaultEvenAboutErrorsThatItThrows) {
  in_child([] {
    set_variable("");
    use_quarry();
  });
}

TEST(Log, FollowsTheEnvironmentVariableInAnyCase) {
  in_child(
      [] {
        set_variable(" Debug ");
        use_quarry();
      },
      ::testing::AllOf(HasSubstr("quarry"), HasSubstr("pool:limit=64MiB")));
}

TEST(Log, PrefersALevelSetInCodeToTheVariable) {
  in_child([] {
    set_variable("trace");
    set_log_level("off");
    use_quarry();
  });
}

TEST(Log, RefusesAnUnknownLevelAndSaysWhereItCameFrom) {
  in_child([] {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, set_log_level("loud")), HasSubstr("loud"));
    set_variable("chatty");
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, Context::host()),
                ::testing::AllOf(HasSubstr("QUARRY_LOG"), HasSubstr("chatty"), HasSubstr("debug")));
  });
}

}  // namespace
}  // namespace quarry::test
