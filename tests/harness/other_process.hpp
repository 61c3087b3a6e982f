#pragma once

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <functional>

namespace quarry::test {

/// A process that was forked before CUDA started, and two pipes between it and its parent.
class OtherProcess {
 public:
  explicit OtherProcess(const std::function<void(const OtherProcess&)>& body) {
    std::array<int, 2> down{};
    std::array<int, 2> up{};
    EXPECT_EQ(pipe(down.data()) + pipe(up.data()), 0);
    id_ = fork();
    in_ = id_ == 0 ? down[0] : up[0];
    out_ = id_ == 0 ? up[1] : down[1];
    close(id_ == 0 ? down[1] : up[1]);
    if (id_ != 0) return;
    body(*this);
    std::_Exit(EXIT_SUCCESS);
  }

  template <class T>
  void send(const T& value) const {
    EXPECT_EQ(::write(out_, &value, sizeof value), sizeof value);
  }

  template <class T>
  [[nodiscard]] T receive() const {
    T value{};
    EXPECT_EQ(read(in_, &value, sizeof value), sizeof value);
    return value;
  }

  /// Waits for its end, and returns its status.
  int join(int signal = 0) const {  // NOLINT(*-nodiscard)
    kill(id_, signal);
    int status = -1;
    waitpid(id_, &status, 0);
    return status;
  }

 private:
  pid_t id_;
  int in_;
  int out_;
};

}  // namespace quarry::test
