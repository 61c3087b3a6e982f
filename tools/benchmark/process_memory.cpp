#include "benchmark/process_memory.hpp"

#include <malloc.h>
#include <unistd.h>

#include <fstream>
#include <stdexcept>

#include "benchmark/workloads.hpp"

namespace quarry::bench {

ProcessMemory process_memory() {
  malloc_trim(0);
  double address_pages = 0;
  double resident_pages = 0;
  if (!(std::ifstream("/proc/self/statm") >> address_pages >> resident_pages)) {
    throw std::runtime_error("/proc/self/statm cannot be read");
  }
  const double mib_per_page = static_cast<double>(sysconf(_SC_PAGESIZE)) / mib;
  return {address_pages * mib_per_page, resident_pages * mib_per_page};
}

}  // namespace quarry::bench
