#pragma once

#include <utility>

namespace quarry::detail {

/// Undoes a half-finished job at the end of the scope, unless it was committed.
template <class Undo>
class Rollback {
 public:
  explicit Rollback(Undo undo) noexcept : undo_(std::move(undo)) {}

  ~Rollback() {
    if (!committed_) undo_();
  }

  Rollback(const Rollback&) = delete;
  Rollback& operator=(const Rollback&) = delete;

  void commit() noexcept { committed_ = true; }

 private:
  Undo undo_;
  bool committed_ = false;
};

/// Runs a step at the end of the scope, however that is left.
template <class Step>
class AtScopeEnd {
 public:
  explicit AtScopeEnd(Step step) noexcept : step_(std::move(step)) {}
  ~AtScopeEnd() { step_(); }

  AtScopeEnd(const AtScopeEnd&) = delete;
  AtScopeEnd& operator=(const AtScopeEnd&) = delete;

 private:
  Step step_;
};

/// Gives `variable` a value until the result is destroyed.
template <class T>
[[nodiscard]] auto set_for_scope(T& variable, T value) noexcept {
  return AtScopeEnd([&variable, before = std::exchange(variable, value)] { variable = before; });
}

}  // namespace quarry::detail
