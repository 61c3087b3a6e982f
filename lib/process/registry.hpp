#pragma once

#include <atomic>
#include <cstdint>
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
struct SharingState;
struct Snapshots;
struct StagingState;
struct TorchState;
class TraceFile;

struct KnownTrace {
  std::weak_ptr<TraceFile> file;
  std::shared_ptr<TraceFile> pipe;  ///< Keeps `file` open, unless that is a regular file.
  int begun_by = 0;                 ///< This process or, after a fork, an ancestor; 0 at first.
  bool is_joined = false;           ///< Whether that process was not the first to write to it.
};

/// What the whole process shares on one device.
struct DeviceState {
  std::vector<std::weak_ptr<Allocator>> allocators;
  std::weak_ptr<Allocator> default_allocator;
  std::shared_ptr<Allocator> idle_default_pool;  ///< Kept for its cache while nobody uses it.
  std::string idle_default_spec;  ///< What `QUARRY_ALLOCATOR` said when that was made.
  std::shared_ptr<StagingState> staging;
  std::shared_ptr<Snapshots> snapshots;
};

/// The part of a device's state that requests read, and which therefore needs no lock. What it
/// points to is set once and never destroyed.
struct UnlockedDeviceState {
  std::atomic<const Stream*> legacy_stream{nullptr};
  std::atomic<const Context*> standard_context{nullptr};
  std::atomic<std::uint64_t> epoch_of_raw_blocks{0};
  std::atomic<void (*)(int ordinal)> trim_foreign{nullptr};
};

/// `device` must exist.
[[nodiscard]] UnlockedDeviceState& unlocked_state(Device device) noexcept;

/// Empties the cache of a framework's own allocator, if that has been tied to Quarry's.
void trim_foreign_allocator(Device device) noexcept;

/// All that the whole process shares. It is never destroyed, since static and thread-local buffers
/// may be freed while the process exits.
struct Registry {
  /// The state of `device`, which stays at its address.
  DeviceState& on(Device device) { return devices[device.ordinal()]; }

  std::map<int, DeviceState> devices;
  std::vector<Strategy> user_strategies;
  std::map<std::string, KnownTrace> trace_files;  ///< All that were ever opened.
  std::set<int> closed_in_child;  ///< File descriptors that a forked child must not keep.
  std::shared_ptr<SharingState> sharing;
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
[[nodiscard]] std::unique_lock<RecursiveMutex> lock_for_creation();

/// Every listed allocator that still exists, on any device.
[[nodiscard]] std::vector<std::shared_ptr<Allocator>> all_allocators();

}  // namespace quarry::detail
