// What tools/demo runs: Quarry's main job from end to end, with every result checked.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <ranges>
#include <stdexcept>
#include <string>
#include <vector>

#include <quarry/quarry.hpp>

#include "command/common/status_line.hpp"
#include "command/replay/replay.hpp"
#include "command/trace/reader.hpp"

namespace {

constexpr int count = 1 << 20;

void check(bool holds, const std::string& claim) {
  if (!holds) throw std::runtime_error("this does not hold: " + claim);
  std::cout << "  ok  " << claim << '\n';
}

quarry::Context make_context() try {
  return quarry::Context::create(0);
} catch (const quarry::Error& error) {
  std::cout << "No GPU can be used: " << error.what() << "\nUsing the host device instead.\n\n";
  return quarry::Context::host();
}

double mean(const std::vector<float>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
}

void make_buffers(const quarry::Context& ctx) {
  std::cout << "\n2. Buffers of " << count << " elements\n";
  check(ctx.fill<float>(count, 1.0F).to_host() == std::vector<float>(count, 1.0F),
        "fill: every element is 1");
  check(std::ranges::equal(ctx.ascending<int>(count, 0, 1).to_host(), std::views::iota(0, count)),
        "ascending: element i is i");

  const std::vector<float> noise = ctx.random<float>(count, -1.0F, 1.0F, 42).to_host();
  const auto [least, most] = std::ranges::minmax(noise);
  check(least >= -1 && most < 1 && std::abs(mean(noise)) < 0.01,
        "random: the values lie in [-1, 1), around 0");
  check(std::abs(mean(ctx.normal<float>(count, 5.0F, 1.0F, 42).to_host()) - 5) < 0.01,
        "normal: the mean is 5, as asked");
  check(std::ranges::is_sorted(ctx.sorted_random<std::uint32_t>(count, 0, 999, 42).to_host()),
        "sorted_random: the keys are in order");
  check(ctx.upload(noise).to_host() == noise, "upload: what goes up comes back");
}

void swap_allocators(const quarry::Context& ctx) {
  std::cout << "\n3. Swapping allocators while a buffer is alive\n";
  const quarry::Buffer<int> older = ctx.random<int>(count, 0, 1'000'000, 7);
  for (const std::string& spec : quarry::tools::comparable_strategies(ctx.device())) {
    ctx.set_allocator(spec);
    const quarry::Buffer<int> newer = ctx.random<int>(count, 0, 1'000'000, 7);
    check(newer.to_host() == older.to_host(),
          spec + " holds " + quarry::format_size(ctx.allocator()->stats().live_bytes) +
              ", and the older buffer is intact");
  }
}

void replay(quarry::Device device, const std::filesystem::path& file) {
  namespace tools = quarry::tools;
  std::cout << "\n4. A real program's requests: " << file.filename().string() << '\n';
  const tools::Trace trace = tools::read_trace(file);
  const bool verified = !device.is_host();  // It writes hundreds of gigabytes.
  std::vector<tools::ReplayResult> results;
  for (const std::string& spec : tools::comparable_strategies(device)) {
    results.push_back(
        tools::replay(trace, device, spec, verified, tools::StatusLine(spec).progress()));
  }
  tools::print_comparison(std::cout, trace, device, results);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 2) throw std::invalid_argument("usage: quarry-tour TRACE");
  const quarry::Context ctx = make_context();
  std::cout << "1. A context on " << ctx.device().to_string() << " ("
            << ctx.device().properties().name << "), with the allocator " << ctx.allocator()->spec()
            << '\n';
  make_buffers(ctx);
  swap_allocators(ctx);
  replay(ctx.device(), argv[1]);
  return EXIT_SUCCESS;
} catch (const std::exception& error) {
  std::cerr << "quarry-tour: " << error.what() << '\n';
  return EXIT_FAILURE;
}
