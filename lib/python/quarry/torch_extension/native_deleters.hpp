#pragma once

#include <c10/core/Allocator.h>

#include <mutex>
#include <unordered_map>

namespace quarry::torch {

/// How to free each block of PyTorch's own allocator. That depends on whether it was caching when
/// it made the block, which a program can change. Thread-safe.
class NativeDeleters {
 public:
  void add(const void* pointer, c10::DeleterFnPtr deleter) {
    const std::scoped_lock lock(mutex_);
    deleters_[pointer] = deleter;
  }

  [[nodiscard]] c10::DeleterFnPtr find(const void* pointer, c10::DeleterFnPtr otherwise) {
    const std::scoped_lock lock(mutex_);
    const auto found = deleters_.find(pointer);
    return found != deleters_.end() ? found->second : otherwise;
  }

  [[nodiscard]] c10::DeleterFnPtr remove(const void* pointer, c10::DeleterFnPtr otherwise) {
    const std::scoped_lock lock(mutex_);
    const auto node = deleters_.extract(pointer);
    return node ? node.mapped() : otherwise;
  }

 private:
  std::mutex mutex_;
  std::unordered_map<const void*, c10::DeleterFnPtr> deleters_;
};

}  // namespace quarry::torch
