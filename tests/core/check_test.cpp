// The options that find users' bugs: `check` and `poison`, and the labels in their reports.

#include <string>
#include <thread>
#include <vector>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"

namespace quarry::test {
namespace {

using ::testing::AllOf;
using Kind = Misuse::Kind;

std::vector<Subject> checked_subjects() {
  std::vector<Subject> subjects;
  for (const Device device : {Device(0), Device::host()}) {
    for (const Subject& subject : subjects_on(device)) {
      if (subject.checked) subjects.push_back(subject);
    }
  }
  return subjects;
}

class Check : public Conformance {
 protected:
  void SetUp() override {
    Conformance::SetUp();
    if (IsSkipped()) return;
    allocator->set_misuse_handler([this](const Misuse& misuse) { reports.push_back(misuse); });
  }

  Pattern take_labelled(std::size_t bytes, std::string_view name) const {
    const Label label(name);
    return take(bytes);
  }

  void expect_report(Kind kind, const Pattern& block, const std::string& label) {
    ASSERT_EQ(reports.size(), 1U);
    const Misuse report = std::exchange(reports, {}).front();
    EXPECT_EQ(report.kind, kind);
    EXPECT_EQ(report.pointer, block.pointer);
    EXPECT_EQ(report.bytes, block.bytes);
    EXPECT_EQ(report.label, label);
    EXPECT_THAT(report.message, AllOf(HasSubstr(std::to_string(block.bytes)), HasSubstr(label)));
  }

  std::vector<Misuse> reports;
};

INSTANTIATE_TEST_SUITE_P(EveryStrategy, Check, ::testing::ValuesIn(checked_subjects()),
                         ::testing::PrintToStringParamName());

TEST_P(Check, ReportsAndIgnoresADoubleFree) {
  const Pattern block = take_labelled(1000, "twice");
  give(block);
  give(block);
  expect_report(Kind::double_free, block, "twice");
  EXPECT_EQ(stats().deallocations, 1U);
}

TEST_P(Check, ReportsAndIgnoresAForeignOrInteriorPointer) {
  const auto other = subject().make();
  const Pattern foreign{other->allocate(1000, stream()), 1000};
  give(foreign);
  expect_report(Kind::foreign_pointer, foreign, "");
  other->deallocate(foreign.pointer, foreign.bytes, stream());

  const Pattern block = take(1000);
  const Pattern interior{static_cast<char*>(block.pointer) + 256, 744};
  give(interior);
  expect_report(Kind::foreign_pointer, interior, "");
  EXPECT_EQ(stats().live_bytes, 1000U);
  give(block);
}

TEST_P(Check, ReportsAWrongSizeAndFreesTheTrueOne) {
  for (const std::size_t named : {0, 999, 1001, 50'000'000}) {
    const Pattern block = take_labelled(1000, "sized");
    give({block.pointer, named});
    expect_report(Kind::wrong_size, block, "sized");
    EXPECT_EQ(stats().live_bytes, 0U);
  }
}

TEST_P(Check, ReportsOneByteWrittenJustOutsideABlock) {
  for (const std::ptrdiff_t offset : {-1, 1001}) {
    const Pattern block = take_labelled(1001, "spilled");
    write(device(), stream(), {static_cast<char*>(block.pointer) + offset, 1, 0}, slowly / 10);
    give(block);
    expect_report(Kind::overrun, block, "spilled");
  }
}

TEST_P(Check, ReportsAnOverrunMadeOnADeclaredStream) {
  const Stream other = new_stream();
  const Pattern block = take(1000);
  other.wait(Event(stream()));
  allocator->use_on(block.pointer, other);
  write(device(), other, {block.pointer, 1001, 0}, slowly / 10);
  give(block);
  expect_report(Kind::overrun, block, "");
}

TEST_P(Check, ReportsALeakWhenTheAllocatorEnds) {
  give(take_labelled(500, "freed"));
  const Pattern block = take_labelled(1000, "forgotten");
  allow_leak(block.pointer);
  allocator.reset();
  expect_report(Kind::leak, block, "forgotten");
}

TEST_P(Check, NamesABlockByTheLabelsAroundItsAllocationInItsOwnThread) {
  const auto label_of = [&](const Pattern& block) {
    give({block.pointer, block.bytes + 1});
    return std::exchange(reports, {}).at(0).label;
  };
  const Label outer("outer");
  EXPECT_EQ(label_of(take_labelled(8, "inner")), "outer/inner");
  EXPECT_EQ(label_of(take(8)), "outer");
  std::jthread([&] { EXPECT_EQ(label_of(take(8)), ""); }).join();
}

TEST(CheckWithoutAHandler, LogsMisuseAndLeaksAtExit) {
  in_child(
      [] {
        static const auto* const never_destroyed =
            new std::shared_ptr<Allocator>(make_allocator(Device::host(), "pool:check"));
        Allocator& allocator = **never_destroyed;
        const Label label("kept");
        std::ignore = allocator.allocate(1234, nullptr);
        void* const twice = allocator.allocate(77, nullptr);
        allocator.deallocate(twice, 77, nullptr);
        allocator.deallocate(twice, 77, nullptr);
      },
      AllOf(HasSubstr("double free"), HasSubstr("leak"), HasSubstr("1234"), HasSubstr("kept")));
}

TEST_P(EveryStrategy, PoisonsFreshAndReusedMemoryOnRequest) {
  remake("poison");
  for (int round = 0; round < 2; ++round) {
    const Pattern block = take(1001);
    EXPECT_TRUE(holds(device(), stream(), {block.pointer, block.bytes, 0xFFFF'FFFF}));
    write(device(), stream(), block);
    give(block);
  }
}

}  // namespace
}  // namespace quarry::test
