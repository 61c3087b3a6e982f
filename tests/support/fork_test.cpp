#include <linux/filter.h>
#include <linux/membarrier.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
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

/// Has the kernel answer each call of membarrier(2) with `action`.
void filter_membarrier(unsigned action) {
  std::array<sock_filter, 4> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_membarrier, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, action),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}

TEST(Membarrier, MayBeForbiddenAfterStartUp) {
  if (syscall(SYS_membarrier, 0, 0, 0) <= 0) GTEST_SKIP() << "needs membarrier(2)";
  in_child([] {
    const Context ctx = Context::create(Device::host());
    const auto use = [&](int value) {
      for (int i = 0; i < 5000; ++i) ASSERT_EQ(ctx.upload(std::array{value}).element(0), value);
    };
    use(0);
    filter_membarrier(SECCOMP_RET_ERRNO | EPERM);
    ASSERT_LT(syscall(SYS_membarrier, 0, 0, 0), 0);
    const std::jthread other(use, 1);
    use(2);
  });
}

volatile std::sig_atomic_t is_registered = 0;

/// Answers a trapped membarrier(2) like a kernel that does not yet know the process.
void refuse_until_registered(int /*signal*/, siginfo_t* /*info*/, void* context) {
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
#ifdef __aarch64__
  const auto command = machine.regs[0];
  auto& result = machine.regs[0];
#else
  const auto command = machine.gregs[REG_RDI];
  auto& result = machine.gregs[REG_RAX];
#endif
  if (command == MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED) is_registered = 1;
  result = is_registered != 0 ? 0 : -EPERM;
}

TEST(Membarrier, IsRegisteredAgainInAForkedChildThatDidNotInheritIt) {
  if (syscall(SYS_membarrier, 0, 0, 0) <= 0) GTEST_SKIP() << "needs membarrier(2)";
  in_child([] {
    const Context ctx = Context::create(Device::host());
    for (int i = 0; i < 1000; ++i) std::ignore = ctx.allocate<char>(100);  // Biases the locks.
    if (fork() == 0) {
      struct sigaction action{};
      action.sa_sigaction = refuse_until_registered;
      action.sa_flags = SA_SIGINFO;
      sigaction(SIGSYS, &action, nullptr);
      filter_membarrier(SECCOMP_RET_TRAP);
      if (fork() == 0) std::_Exit(EXIT_SUCCESS);  // A fork fences all threads.
      std::ignore = ctx.allocate<char>(100);
      std::_Exit(is_registered != 0 ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int status = -1;
    wait(&status);
    EXPECT_EQ(status, 0);
  });
}

}  // namespace
}  // namespace quarry::test
