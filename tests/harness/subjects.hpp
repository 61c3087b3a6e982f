#pragma once

#include <iosfwd>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <quarry/allocator.hpp>
#include <quarry/device.hpp>

namespace quarry::test {

/// A strategy on a device, as the conformance suite tries it.
struct Subject {
  std::string strategy;
  std::string variant{};  ///< An option that selects another implementation.
  bool works_on_host = false;
  bool caches = false;        ///< Whether it keeps freed memory.
  bool waits = false;         ///< Whether a free waits for its stream although it caches.
  bool host_visible = false;  ///< Whether its memory is the host's, and not the GPU's.
  bool checked = false;
  Device device = 0;

  /// Its spec, with further `options` such as "limit=1GiB".
  [[nodiscard]] std::string spec(std::string_view options = {}) const;

  [[nodiscard]] std::shared_ptr<Allocator> make(std::string_view options = {}) const;

  /// Whether allocations and frees leave the stream running. `check` waits, to read the guards.
  [[nodiscard]] bool asynchronous() const { return caches && !waits && !checked; }

  /// Writes a name such as "pool_check_host".
  friend std::ostream& operator<<(std::ostream& out, const Subject& subject);
};

/// Every strategy that works on `device`, plain and with `check`.
[[nodiscard]] std::vector<Subject> subjects_on(Device device);

}  // namespace quarry::test
