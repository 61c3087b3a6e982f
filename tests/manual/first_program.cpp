// The program of docs/getting-started.md.

#include <iostream>
#include <vector>

#include <quarry/quarry.hpp>

int main() try {
  const bool has_gpu = !quarry::Device::gpus().empty();
  const quarry::Context ctx = has_gpu ? quarry::Context::create(0) : quarry::Context::host();

  const quarry::Buffer<int> evens = ctx.ascending(5, /*first*/ 0, /*step*/ 2);
  for (const int value : evens.to_host()) std::cout << value << ' ';
  std::cout << "in " << ctx.allocator()->stats().live_bytes << " bytes\n";
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
