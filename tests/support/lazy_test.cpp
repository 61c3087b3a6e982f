#include "support/lazy.hpp"

#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdlib>
#include <latch>
#include <thread>

#include "harness/child.hpp"

namespace quarry::test {
namespace {

TEST(Lazy, MakesAForkWaitForTheThreadThatIsMakingTheValue) {
  in_child([] {
    static constinit detail::Lazy<int> value;
    pthread_atfork(
        detail::ForkGate::close, [] { detail::ForkGate::open(false); },
        [] { detail::ForkGate::open(true); });
    std::latch has_begun(1);
    const std::jthread maker([&] {
      value.get([&] {
        has_begun.count_down();
        while (!detail::ForkGate::is_closed()) std::this_thread::yield();
        return 1;
      });
    });
    has_begun.wait();
    if (fork() == 0) {
      alarm(10);
      std::_Exit(value.get([] { return 2; }));
    }
    int status = -1;
    wait(&status);
    EXPECT_EQ(status, W_EXITCODE(1, 0));
  });
}

}  // namespace
}  // namespace quarry::test
