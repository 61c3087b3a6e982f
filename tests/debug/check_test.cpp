// The options that find users' bugs: `check` and `poison`, and the labels in their reports.

#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"

namespace quarry::test {
namespace {

using ::testing::AllOf;
using ::testing::ExitedWithCode;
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

/// An allocator that lasts until the process ends, and has no handler.
Allocator& lasting_allocator() {
  static const auto* const never_destroyed =
      new std::shared_ptr<Allocator>(make_allocator(Device::host(), "pool:check"));
  return **never_destroyed;
}

void leak() {
  const Label label("kept");
  std::ignore = lasting_allocator().allocate(1234, nullptr);
}

void free_twice() {
  void* const twice = lasting_allocator().allocate(77, nullptr);
  for (int time = 0; time < 2; ++time) lasting_allocator().deallocate(twice, 77, nullptr);
}

class CheckWithoutAHandler : public ::testing::Test {
  void SetUp() override { GTEST_FLAG_SET(death_test_style, "threadsafe"); }
};

TEST_F(CheckWithoutAHandler, LogsMisuseAndLeaksAtExit) {
  EXPECT_EXIT(
      (leak(), free_twice(), std::exit(0)), ExitedWithCode(1),
      AllOf(HasSubstr("double free"), HasSubstr("leak"), HasSubstr("1234"), HasSubstr("kept")));
}

TEST_F(CheckWithoutAHandler, FailsTheProcessAfterItsExitHandlersAndFlushes) {
  const auto run = [](void (*mistake)()) {
    static std::FILE* const buffered = fdopen(dup(STDERR_FILENO), "w");
    std::ignore = std::atexit([] { std::fputs("the program's last words", buffered); });
    mistake();
    std::exit(0);
  };
  EXPECT_EXIT(run(free_twice), ExitedWithCode(1), "the program's last words");
  EXPECT_EXIT(run(leak), ExitedWithCode(1), "the program's last words");
}

TEST_F(CheckWithoutAHandler, KeepsTheProgramsOwnFailure) {
  EXPECT_EXIT((free_twice(), std::exit(7)), ExitedWithCode(7), "double free");
}

TEST_F(CheckWithoutAHandler, DoesNotBlameAForkedChildForItsParent) {
  const auto exit_as_child_does = [] {
    leak();
    free_twice();
    if (fork() == 0) std::exit(0);
    int status = -1;
    wait(&status);
    std::_Exit(status == 0 ? 0 : 2);
  };
  EXPECT_EXIT(exit_as_child_does(), ExitedWithCode(0), ::testing::Not(HasSubstr("leak")));
}

TEST(CheckWithAHandler, LeavesTheExitStatusAlone) {
  in_child([] {
    static int reports = 0;
    lasting_allocator().set_misuse_handler([](const Misuse&) { ++reports; });
    free_twice();
    leak();
    EXPECT_EQ(reports, 1);
  });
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
