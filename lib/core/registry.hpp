#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <quarry/strategy.hpp>

#include "support/mutex.hpp"

namespace quarry {
class Context;
}

namespace quarry::detail {

// State that belongs to a higher layer, which defines it and makes it on first use.
struct RawBlocks;
struct StagingState;
struct TorchState;

/// What the whole process shares on one device.
struct DeviceState {
  std::optional<Stream> legacy_stream;
  std::optional<Stream> raw_stream;  ///< Where `allocate_raw` takes blocks for every stream.
  std::vector<std::weak_ptr<Allocator>> allocators;
  std::weak_ptr<Allocator> default_allocator;
  std::shared_ptr<const Context> standard_context;
  std::shared_ptr<StagingState> staging;
};

/// All that the whole process shares. It is never destroyed, since static and thread-local buffers
/// may be freed while the process exits.
struct Registry {
  /// The state of `device`, which stays at its address.
  DeviceState& on(Device device) { return devices[device.ordinal()]; }

  std::map<int, DeviceState> devices;
  std::vector<Strategy> user_strategies;
  std::set<std::string> trace_files;
  std::shared_ptr<RawBlocks> raw_blocks;
  std::shared_ptr<TorchState> torch;
};

/// Locks the registry until the end of the scope. Take no other lock meanwhile, and neither call
/// nor destroy an allocator.
class LockedRegistry {
 public:
  LockedRegistry();
  Registry* operator->() const noexcept { return registry_; }

 private:
  std::unique_lock<Mutex> lock_;
  Registry* registry_;
};

/// The object in `slot`, which is made if there is none.
template <class T>
T& get_or_make(std::shared_ptr<T>& slot) {
  if (slot == nullptr) slot = std::make_shared<T>();
  return *slot;
}

/// Held while an object for the registry is being made, so that it is made once. A thread may take
/// it again: a user's strategy can be built on another device's standard context.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock_for_creation();

/// Every listed allocator that still exists, on any device.
[[nodiscard]] std::vector<std::shared_ptr<Allocator>> all_allocators();

}  // namespace quarry::detail
