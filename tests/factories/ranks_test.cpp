// What the processes of one job draw.

#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <functional>
#include <set>

#include "factories/fixture.hpp"
#include "harness/child.hpp"

namespace quarry::test {
namespace {

constexpr std::array rank_variables{"OMPI_COMM_WORLD_RANK", "PMIX_RANK",    "PMI_RANK", "PMI_ID",
                                    "MV2_COMM_WORLD_RANK",  "SLURM_PROCID", "RANK"};

/// The first two values that a lone process draws with no seed.
constexpr std::array lone_values{712'566'158, 415'568'704};

int draw(Seed seed = {}) { return Context::host().random(1, 0, 1 << 30, seed).element(0); }

/// Runs `body` in a new process that no launcher has given a rank.
void in_lone_process(const std::function<void()>& body) {
  in_child([&] {
    for (const char* variable : rank_variables) unsetenv(variable);
    body();
  });
}

/// What `body` returns in a child of `start`.
int result_of_child(pid_t (*start)(), const std::function<int()>& body) {
  std::array<int, 2> ends{};
  EXPECT_EQ(pipe(ends.data()), 0);
  int result = 0;
  const pid_t child = start();
  if (child == 0) {
    result = body();
    std::_Exit(::write(ends[1], &result, sizeof result) > 0 ? EXIT_SUCCESS : EXIT_FAILURE);
  }
  close(ends[1]);
  EXPECT_EQ(read(ends[0], &result, sizeof result), sizeof result);
  close(ends[0]);
  waitpid(child, nullptr, 0);
  return result;
}

int in_fork(const std::function<int()>& body) { return result_of_child(fork, body); }

/// A copy of the process that runs no fork handler, and so is like another run of the program.
pid_t start_twin() { return static_cast<pid_t>(syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)); }

using Ranks = std::initializer_list<std::pair<const char*, const char*>>;

int in_run_with(Ranks ranks, const std::function<int()>& body) {
  return result_of_child(start_twin, [&] {
    for (const auto& [variable, rank] : ranks) setenv(variable, rank, 1);
    return body();
  });
}

int unseeded() { return draw(); }

TEST(UnseededValues, DifferInEachForkedChildAndStayTheSameInTheParent) {
  in_lone_process([] {
    std::set<int> values(lone_values.begin(), lone_values.end());
    for (const int expected : lone_values) {  // Before the context's first draw, and after it.
      for (int child = 0; child < 3; ++child) {
        EXPECT_TRUE(values.insert(in_fork(unseeded)).second);
        EXPECT_TRUE(values.insert(in_fork([] { return in_fork(unseeded); })).second);
      }
      EXPECT_EQ(draw(), expected);
    }
  });
}

TEST(UnseededValues, DifferOnEachRankOfEachLauncher) {
  in_lone_process([] {
    for (const char* variable : rank_variables) {
      std::set<int> values;
      for (const char* rank : {"0", "1", "2", "10"}) {
        EXPECT_TRUE(values.insert(in_run_with({{variable, rank}}, unseeded)).second) << variable;
      }
    }
  });
}

TEST(UnseededValues, DifferOnEachRankOfNestedLaunchers) {
  in_lone_process([] {
    std::set<int> values;
    for (const char* task : {"0", "1", "2"}) {
      for (const char* worker : {"0", "1", "2"}) {
        values.insert(in_run_with({{"SLURM_PROCID", task}, {"RANK", worker}}, unseeded));
      }
    }
    EXPECT_EQ(values.size(), 9U);
  });
}

TEST(UnseededValues, AreALoneProcesssOnRankZeroOrWithARankThatIsNoNumber) {
  in_lone_process([] {
    EXPECT_EQ(in_run_with({{"SLURM_PROCID", "0"}, {"RANK", "major"}}, unseeded), lone_values[0]);
  });
}

TEST(UnseededValues, RepeatInTheNextRun) {
  in_lone_process([] {
    const auto run = [] { return in_run_with({{"RANK", "3"}}, [] { return in_fork(unseeded); }); };
    EXPECT_EQ(run(), run());
  });
}

TEST(SeededValues, AreTheSameOnEveryRankAndInForkedChildren) {
  in_lone_process([] {
    const auto given = [] { return draw(42); };
    const auto set = [] {
      Context::host().set_seed(42);
      return draw();
    };
    EXPECT_EQ(in_run_with({{"RANK", "3"}}, given), given());
    EXPECT_EQ(in_run_with({{"RANK", "3"}}, set), set());
    EXPECT_EQ(in_fork(given), given());
    const int continued_in_child = in_fork(unseeded);
    EXPECT_EQ(continued_in_child, draw());
  });
}

}  // namespace
}  // namespace quarry::test
