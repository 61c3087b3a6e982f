#pragma once

namespace quarry::bench {

/// What this process holds, in MiB.
struct ProcessMemory {
  double addresses = 0;  ///< Reserved or mapped, whether for the host or for a GPU.
  double resident = 0;   ///< Host memory, less what malloc can give back.
};

[[nodiscard]] ProcessMemory process_memory();

}  // namespace quarry::bench
