#include "requests/out_of_memory_message.hpp"

#include <algorithm>

#include "requests/allocator_core.hpp"
#include "support/arithmetic.hpp"
#include "support/format.hpp"
#include "support/text.hpp"

namespace quarry::detail {
namespace {

constexpr unsigned holders_named = 5;

std::string describe_largest_holders(const LabelCounter& labels) {
  std::string text;
  for (const Holder& holder : labels.largest_holders(holders_named)) {
    text +=
        fmt::format("{} \"{}\" {} in {}", text.empty() ? " Largest holders:" : ",", holder.label,
                    format_size(holder.live_bytes), count_of(holder.live_blocks, "block"));
  }
  return text.empty() ? text : text + '.';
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
  std::string text = fmt::format(
      "out of memory on {}: {} ({} bytes) requested from {}, which has {} live in {}, {} reserved, "
      "and {}. The {} has {} free of {}.",
      allocator.device().to_string(), format_size(requested), requested, allocator.spec(),
      format_size(now.live_bytes), count_of(now.allocations - now.deallocations, "block"),
      format_size(now.reserved_bytes), limit ? "a limit of " + format_size(*limit) : "no limit",
      place, format_size(device.free_bytes), format_size(device.total_bytes));
  text += describe_largest_holders(core.labels);

  if (const AwayBytes& away = core.reserved.away; away.spill_limit != 0) {
    text += fmt::format(" It has spilled {} of the {} that it may.", format_size(away.spilled),
                        format_size(away.spill_limit));
  }

  if (requested > device.total_bytes) {
    return text + " That is more than the whole " + place + ": check the size, or split the work.";
  }
  if (const std::size_t held = core.held_blocks.bytes(Hold::Kind::graphs)) {
    text += fmt::format(" CUDA graphs hold {} until they are destroyed.", format_size(held));
  }
  if (const std::size_t held = core.held_blocks.bytes(Hold::Kind::processes)) {
    text += fmt::format(" Other processes still have {} of freed blocks open.", format_size(held));
  }
  if (auto* builtin = core.strategy.builtin()) text += builtin->describe_unusable_memory(requested);
  if (limit && excess_of(*limit, now.reserved_bytes) < device.free_bytes) {
    return text + " Raise the limit, free buffers, or work on less at a time.";
  }
  const std::size_t of_others =
      excess_of(device.total_bytes, device.free_bytes + now.reserved_bytes);
  return fmt::format(
      "{} Free buffers, work on less at a time, or stop other users of the {}, which hold {}.",
      text, place, format_size(of_others));
}

}  // namespace quarry::detail
