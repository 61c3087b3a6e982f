#include "core/out_of_memory_message.hpp"

#include <algorithm>
#include <map>
#include <ranges>
#include <sstream>
#include <utility>

#include "core/allocator_core.hpp"

namespace quarry::detail {
namespace {

constexpr std::size_t holders_named = 5;

void describe_largest_holders(const BlockTable& blocks, std::ostream& out) {
  struct Holder {
    std::string label;
    std::size_t bytes = 0;
    std::size_t blocks = 0;
  };
  std::map<std::string, Holder> by_label;
  for (const BlockRecord& record : blocks.records()) {
    if (record.label == nullptr) continue;
    Holder& holder = by_label.try_emplace(*record.label, Holder{*record.label}).first->second;
    holder.bytes += record.bytes;
    ++holder.blocks;
  }
  std::vector<Holder> largest(std::min<std::size_t>(by_label.size(), holders_named));
  std::ranges::partial_sort_copy(by_label | std::views::values, largest, std::greater(),
                                 &Holder::bytes, &Holder::bytes);
  const char* separator = " Largest holders: ";
  for (const Holder& holder : largest) {
    out << std::exchange(separator, ", ") << '"' << holder.label << "\" "
        << format_size(holder.bytes) << " in " << holder.blocks
        << (holder.blocks == 1 ? " block" : " blocks");
  }
  if (!largest.empty()) out << '.';
}

}  // namespace

std::string out_of_memory_message(Allocator& allocator, std::size_t requested) {
  const AllocatorCore& core = AllocatorCore::of(allocator);
  const Stats now = allocator.stats();
  const MemoryInfo device = core.strategy.memory_device().memory();
  const std::optional<std::size_t> limit = allocator.limit();
  const char* place = core.strategy.memory_device().is_host() ? "host" : "device";
  std::ostringstream out;
  out << "out of memory on " << allocator.device().to_string() << ": " << format_size(requested)
      << " (" << requested << " bytes) requested from " << allocator.spec() << ", which has "
      << format_size(now.live_bytes) << " live in " << now.allocations - now.deallocations
      << " blocks, " << format_size(now.reserved_bytes) << " reserved, and "
      << (limit ? "a limit of " + format_size(*limit) : "no limit") << ". The " << place << " has "
      << format_size(device.free_bytes) << " free of " << format_size(device.total_bytes) << '.';
  describe_largest_holders(core.blocks, out);

  if (requested > device.total_bytes) {
    out << " That is more than the whole " << place << ": check the size, or split the work.";
    return out.str();
  }
  if (const std::size_t held = core.graph_blocks.bytes()) {
    out << " CUDA graphs hold " << format_size(held) << " until they are destroyed.";
  }
  if (auto* builtin = dynamic_cast<BuiltinAllocator*>(&allocator)) {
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
