#pragma once

#include <memory>
#include <string>

namespace quarry::detail {

using LabelText = std::shared_ptr<const std::string>;

/// The text of this thread's innermost `Label`, or null.
[[gnu::tls_model("initial-exec")]] inline thread_local const LabelText* current_label = nullptr;

}  // namespace quarry::detail
