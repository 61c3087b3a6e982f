#pragma once

#include <unistd.h>

#include <cstddef>
#include <fstream>

namespace quarry::test {

/// The bytes of host memory that this process has.
struct ProcessMemory {
  std::size_t addresses = 0;
  std::size_t resident = 0;
};

inline ProcessMemory process_memory() {
  ProcessMemory pages;
  std::ifstream("/proc/self/statm") >> pages.addresses >> pages.resident;
  const auto page = static_cast<std::size_t>(getpagesize());
  return {pages.addresses * page, pages.resident * page};
}

}  // namespace quarry::test
