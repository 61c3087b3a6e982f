#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <latch>
#include <thread>

#include <quarry/raw.hpp>

#include "harness/child.hpp"
#include "harness/conformance.hpp"

namespace quarry::test {
namespace {

void use_every_lock(const Context& own) {
  const Label label("fork");
  std::ignore = Stream::legacy(Device::host());
  std::ignore = Context::host().allocate<char>(100);
  std::ignore = Context::create(Device::host()).allocate<char>(5_MiB);
  free_raw(allocate_raw(own, 100));
  std::ignore = own.allocator()->stats();
  own.allocator()->trim();
}

TEST(Fork, LeavesNoLockHeldInTheChild) {
  in_child([] {
    const Context own = Context::create(Device::host());
    own.set_allocator("pool");
    const std::jthread busy([&](const std::stop_token& stop) {
      while (!stop.stop_requested()) {
        use_every_lock(own);
        for (int i = 0; i < 300; ++i) std::ignore = own.allocate<char>(100);  // Biases the locks.
      }
    });
    for (int child = 0; child < 200; ++child) {
      const pid_t id = fork();
      if (id == 0) {
        alarm(10);
        use_every_lock(own);
        std::_Exit(EXIT_SUCCESS);
      }
      int status = -1;
      waitpid(id, &status, 0);
      ASSERT_EQ(status, 0) << "child " << child;
    }
  });
}

void forbid_membarrier() {
  std::array<sock_filter, 4> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

TEST(Membarrier, ThatFailsAfterStartUpStopsTheProgramWithAMessage) {
  if (syscall(SYS_membarrier, 0, 0, 0) <= 0) GTEST_SKIP() << "needs membarrier(2)";
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto revoke_without_it = [] {
    const Context ctx = Context::create(Device::host());
    for (int i = 0; i < 1000; ++i) std::ignore = ctx.allocate<char>(100);
    forbid_membarrier();
    std::jthread([&] { std::ignore = ctx.allocate<char>(100); }).join();
  };
  EXPECT_DEATH(revoke_without_it(), "membarrier.*seccomp");
}

}  // namespace
}  // namespace quarry::test
