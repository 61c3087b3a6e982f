#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include <quarry/context.hpp>

namespace quarry::detail {

/// The allocators that have served C and the frameworks, including those since swapped out.
///
/// A framework turns peer access on with `cudaDeviceEnablePeerAccess`, which does nothing for a
/// pool's memory and of which Quarry hears nothing. So each is opened to the others' devices.
class Roster {
 public:
  /// The standard context of `device`, whose allocator is listed from now on.
  [[nodiscard]] Context enter(Device device);

  /// Those that still exist.
  [[nodiscard]] std::vector<std::shared_ptr<Allocator>> allocators();

 private:
  std::mutex mutex_;
  std::vector<std::weak_ptr<Allocator>> listed_;
};

}  // namespace quarry::detail
