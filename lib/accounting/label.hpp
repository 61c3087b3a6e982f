#pragma once

#include <atomic>
#include <memory>
#include <string>

namespace quarry::detail {

using LabelText = std::shared_ptr<const std::string>;

/// One `Label`, in the list of the thread that began it. Labels may end in any order and on any
/// thread, so an ended one is only marked, and its own thread removes it.
struct LabelNode {
  std::string name{};
  LabelNode* outer = nullptr;
  LabelText text{};  ///< Joined to the outer names. Null if that has to be done again.
  std::atomic<bool> has_ended{false};
  bool hides_task_label = false;
};

/// Null means that this thread has no label.
[[gnu::tls_model("initial-exec")]] inline thread_local LabelNode* innermost_label = nullptr;

/// Python's labels belong to a task, and a thread may change tasks between any two requests. So
/// while `task_labels` of them exist, each request calls `read_task_label`. That gives the running
/// task's names, each with a slash after it.
inline std::atomic<int> task_labels{0};
inline std::atomic<std::string (*)()> read_task_label{nullptr};

[[nodiscard]] inline bool may_have_label() noexcept {
  return innermost_label != nullptr || task_labels.load(std::memory_order_relaxed) != 0;
}

/// The text of the running task's labels and then this thread's, or null.
[[nodiscard]] LabelText current_label();

}  // namespace quarry::detail
