#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "simulator/call.hpp"

namespace quarry::sim {

/// Whether a new object gets the handle of the one destroyed last.
enum class Reuse : std::uint8_t { never, at_once };

/// The live objects of one kind. The use of any other handle is a violation.
template <class Handle, class Object>
class Handles {
 public:
  explicit Handles(const char* kind, Reuse reuse = Reuse::never) : kind_(kind), reuse_(reuse) {}

  Handle add(Object object) {
    if (spare_.empty()) spare_.push_back(Handle(last_ += 0x100));
    const Handle handle = spare_.back();
    spare_.pop_back();
    live_.emplace(handle, std::move(object));
    return handle;
  }

  Object& at(Handle handle) {
    const auto found = live_.find(handle);
    if (found == live_.end()) {
      reject(CUDA_ERROR_INVALID_HANDLE, std::string("use of a dead or unknown ") + kind_);
    }
    return found->second;
  }

  void remove(Handle handle) {
    at(handle);
    live_.erase(handle);
    if (reuse_ == Reuse::at_once) spare_.push_back(handle);
  }

  template <class Predicate>
  void remove_if(Predicate should_remove) {
    for (auto next = live_.begin(); next != live_.end();) {
      const auto& [handle, object] = *next++;
      if (should_remove(object)) remove(Handle{handle});
    }
  }

  [[nodiscard]] std::size_t size() const { return live_.size(); }
  auto begin() { return live_.begin(); }
  auto end() { return live_.end(); }

 private:
  const char* kind_;
  Reuse reuse_;
  std::map<Handle, Object> live_;
  std::vector<Handle> spare_;
  std::uintptr_t last_ = 0x1000;
};

}  // namespace quarry::sim
