#include <algorithm>
#include <memory>
#include <stdexcept>
#include <string>

#include <quarry/quarry.hpp>

#include "harness/child.hpp"
#include "harness/errors.hpp"
#include "harness/sizes.hpp"
#include "harness/subjects.hpp"

namespace quarry::test {
namespace {

using ::testing::AllOf;

constexpr Device host = Device::host();

std::shared_ptr<Allocator> make_direct(Device device, const Spec& /*spec*/) {
  return make_allocator(device, "direct");
}

TEST(MakeAllocator, SaysHowToWriteALimitThatIsAFractionOrHasCommas) {
  const auto message = [](const std::string& limit) {
    return QUARRY_MESSAGE(InvalidArgument, make_allocator(host, "pool:limit=" + limit));
  };
  EXPECT_THAT(message("0.8"), HasSubstr("such as 80%"));
  for (const char* limit : {"1,5GiB", "1,5 GiB", "1,000", "1,000,000", "12,5%"}) {
    EXPECT_THAT(message(limit), HasSubstr("A comma separates options"));
  }
}

TEST(MakeAllocator, RefusesASmallNumberWithNoUnitAndALimitThatFitsNoBlock) {
  for (const std::string option :
       {"limit=80", "limit=1.0", "limit=512", "initial=8", "initial=.5"}) {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(host, "pool:" + option)),
                HasSubstr("has no unit"));
  }
  for (const std::string limit : {"0", "0%", "0GiB", "80B"}) {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(host, "direct:limit=" + limit)),
                HasSubstr("room for no block"));
  }
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(0, "pool:limit=8192")),
              HasSubstr("at least 2.00 MiB"));
  EXPECT_EQ(make_allocator(host, "direct:limit=4096")->limit(), 4096U);
  EXPECT_EQ(make_allocator(host, "direct:limit=512B")->limit(), 512U);
  EXPECT_EQ(make_allocator(host, "pool:initial=0")->stats().reserved_bytes, 0U);
}

TEST(Registry, DescribesEveryBuiltInStrategyAndTheSuiteTriesEach) {
  const auto subjects = subjects_on(0);
  int built_in = 0;
  for (const Strategy& strategy : strategies()) {
    if (strategy.summary.empty()) continue;  // One of the tests' own.
    ++built_in;
    EXPECT_NE(std::ranges::count(subjects, strategy.name, &Subject::strategy), 0) << strategy.name;
    for (const Option& option : strategy.options) EXPECT_NE(option.help, "") << option.name;
  }
  EXPECT_GE(built_in, 4);
}

TEST(Registry, DescribesTheCommonOptions) {
  const auto options = common_options();
  for (const char* name : {"limit", "check", "poison", "trace"}) {
    const auto found = std::ranges::find(options, name, &Option::name);
    ASSERT_NE(found, options.end()) << name;
    EXPECT_NE(found->help, "");
  }
}

TEST(Registry, AnswersAnUnknownNameWithTheKnownOnes) {
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(host, "puddle")),
              AllOf(HasSubstr("puddle"), HasSubstr("pool"), HasSubstr("direct")));
  EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(host, "pool:limt=1GiB")),
              AllOf(HasSubstr("limt"), HasSubstr("limit"), HasSubstr("initial")));
}

TEST(Registry, RefusesABadValueForAnyOption) {
  for (const std::string option : {"limit", "initial", "check", "poison"}) {
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(host, "pool:" + option + "=much")),
                AllOf(HasSubstr(option), HasSubstr("much")));
  }
}

TEST(Registry, ExplainsAStrategyThatTheHostDeviceLacks) {
  for (const Subject& subject : subjects_on(0)) {
    if (subject.works_on_host || !subject.variant.empty()) continue;
    EXPECT_THAT(QUARRY_MESSAGE(Unsupported, make_allocator(host, subject.spec())),
                AllOf(HasSubstr(subject.strategy), HasSubstr("host")));
  }
}

TEST(Registry, RefusesAStrategyWithABadOrTakenNameOrNoFactory) {
  const std::size_t before = strategies().size();
  for (const char* name : {"pool", "POOL", "", "two words", "a:b"}) {
    const Strategy strategy{.name = name, .make = make_direct};
    EXPECT_THROW(register_strategy(strategy), InvalidArgument) << name;
  }
  EXPECT_THROW(register_strategy({.name = "idle", .make = nullptr}), InvalidArgument);
  EXPECT_EQ(strategies().size(), before);
}

// A registration lasts as long as the process, so the tests below each take a new one.

TEST(Registry, GivesAUsersFactoryItsOwnOptionsAndAppliesTheCommonOnes) {
  in_child([] {
    std::optional<std::size_t> page;
    register_strategy({.name = "My-Arena_2",
                       .options = {{"page", "the page size"}},
                       .make = [&](Device device, const Spec& spec) {
                         page = spec.size("page");
                         return make_direct(device, spec);
                       }});
    const auto allocator = make_allocator(host, "my-arena_2:page=4KiB,limit=1MiB");
    EXPECT_EQ(page, 4_KiB);
    EXPECT_EQ(allocator->limit(), 1_MiB);
    EXPECT_EQ(Spec(allocator->spec()).name(), "my-arena_2");
    EXPECT_THROW(std::ignore = make_allocator(host, "my-arena_2:initial=1"), InvalidArgument);
  });
}

TEST(Registry, RefusesAFactoryThatReturnsAnAllocatorInUse) {
  in_child([] {
    register_strategy({.name = "shared", .make = [](Device device, const Spec&) {
                         return default_allocator(device);
                       }});
    const auto buffer = Context::host().allocate<int>(1);
    EXPECT_THAT(QUARRY_MESSAGE(InvalidArgument, make_allocator(host, "shared:check")),
                HasSubstr("in use"));
  });
}

TEST(Registry, PassesOnAFactorysErrorAndRefusesItsNull) {
  in_child([] {
    register_strategy({.name = "null", .make = [](Device, const Spec&) { return nullptr; }});
    register_strategy({.name = "throws", .make = [](Device, const Spec&) -> std::nullptr_t {
                         throw std::domain_error("mine");
                       }});
    EXPECT_THAT(QUARRY_MESSAGE(Error, make_allocator(host, "null")), HasSubstr("null"));
    EXPECT_EQ(QUARRY_MESSAGE(std::domain_error, make_allocator(host, "throws")), "mine");
  });
}

}  // namespace
}  // namespace quarry::test
