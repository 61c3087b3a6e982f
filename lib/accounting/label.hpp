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
};

/// Null means that this thread has no label.
[[gnu::tls_model("initial-exec")]] inline thread_local LabelNode* innermost_label = nullptr;

/// The text of this thread's labels, or null.
[[nodiscard]] LabelText current_label();

}  // namespace quarry::detail
