#include "requests/out_of_memory_message.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <sstream>
#include <utility>

#include "requests/allocator_core.hpp"
#include "support/text.hpp"

namespace quarry::detail {
namespace {

constexpr std::size_t holders_named = 5;

void describe_largest_holders(const Allocator& allocator, std::ostream& out) {
  std::size_t named = 0;
  for (const Holder& holder : allocator.holders()) {
    if (holder.label.empty() || holder.live_blocks == 0 || named == holders_named) continue;
    out << (named++ == 0 ? " Largest holders: \"" : ", \"") << holder.label << "\" "
        << format_size(holder.live_bytes) << " in " << count_of(holder.live_blocks, "block");
  }
  if (named != 0) out << '.';
}

}  // namespace

std::string out_of_memory_message(Allocator& allocator, std::size_t requested,
                                  const std::string& cause) {
  if (!cause.empty()) {
    return cause + " That request was made by " + allocator.spec() + ", which is built on it.";
  }
  const AllocatorCore& core = AllocatorCore::of(allocator);
  const Stats now = allocator.stats();
  const MemoryInfo device = core.strategy.memory_device().memory();
  const std::optional<std::size_t> limit = allocator.limit();
  const char* place = core.strategy.memory_device().is_host() ? "host" : "device";
  std::ostringstream out;
  out << "out of memory on " << allocator.device().to_string() << ": " << format_size(requested)
      << " (" << requested << " bytes) requested from " << allocator.spec() << ", which has "
      << format_size(now.live_bytes) << " live in "
      << count_of(now.allocations - now.deallocations, "block") << ", "
      << format_size(now.reserved_bytes) << " reserved, and "
      << (limit ? "a limit of " + format_size(*limit) : "no limit") << ". The " << place << " has "
      << format_size(device.free_bytes) << " free of " << format_size(device.total_bytes) << '.';
  describe_largest_holders(allocator, out);

  if (requested > device.total_bytes) {
    out << " That is more than the whole " << place << ": check the size, or split the work.";
    return out.str();
  }
  if (const std::size_t held = core.held_blocks.bytes(true)) {
    out << " CUDA graphs hold " << format_size(held) << " until they are destroyed.";
  }
  if (const std::size_t held = core.held_blocks.bytes(false)) {
    out << " Other processes still have " << format_size(held) << " of freed blocks open.";
  }
  if (auto* builtin = core.strategy.builtin()) {
    out << builtin->describe_unusable_memory(requested);
  }
  if (limit && *limit - std::min(*limit, now.reserved_bytes) < device.free_bytes) {
    out << " Raise the limit, free buffers, or work on less at a time.";
  } else {
    out << " Free buffers, work on less at a time, or stop other users of the " << place
        << ", which hold "
        << format_size(device.total_bytes -
                       std::min(device.total_bytes, device.free_bytes + now.reserved_bytes))
        << '.';
  }
  return out.str();
}

}  // namespace quarry::detail
