// What happens when a strategy has no memory.

#include <algorithm>
#include <map>
#include <ranges>
#include <sstream>

#include <quarry/error.hpp>

#include "core/census.hpp"
#include "core/supervisor.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

void describe_largest_holders(const Ledger& ledger, std::ostream& out) {
  struct Holder {
    std::string label;
    std::size_t bytes = 0;
    std::size_t blocks = 0;
  };
  std::map<std::string, Holder> by_label;
  for (const Entry& entry : ledger.entries()) {
    if (entry.label == nullptr) continue;
    Holder& holder = by_label.try_emplace(*entry.label, Holder{*entry.label}).first->second;
    holder.bytes += entry.bytes;
    ++holder.blocks;
  }
  std::vector<Holder> largest(std::min<std::size_t>(by_label.size(), 5));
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

void Supervisor::set_out_of_memory_handler(Allocator::OutOfMemoryHandler handler) {
  const std::scoped_lock lock(mutex_);
  out_of_memory_handler_.swap(handler);
}

void* Supervisor::take_or_recover(std::size_t bytes, std::size_t requested, StreamRef stream) {
  const auto ask_handler = [&] {
    std::unique_lock lock(mutex_);
    const Allocator::OutOfMemoryHandler handler = out_of_memory_handler_;
    lock.unlock();
    return handler && handler(requested);
  };
  do {
    if (bytes > largest_request) break;
    if (void* pointer = take(bytes, stream)) return pointer;
    // Emptying the caches for a request that can never fit would only slow the program down.
    if (bytes > budget_.limit().value_or(bytes) || bytes > home().memory().total_bytes) continue;

    log(Level::info, spec_, " is out of memory for ", requested, " bytes, and empties the caches");
    trim();
    if (void* pointer = take(bytes, stream)) return pointer;
    if (!budget_.has_room_for(bytes)) continue;
    for (const auto& other : census()) {
      if (other.get() == &strategy_ || of(*other).home() != home()) continue;
      if (of(*other).can_trim()) attempt("trim another allocator", [&] { other->trim(); });
    }
    if (void* pointer = take(bytes, stream)) return pointer;
  } while (ask_handler());

  if (tracer_) tracer_->write("allocate failure", nullptr, requested, stream);
  throw OutOfMemory(requested, out_of_memory_message(requested));
}

std::string Supervisor::out_of_memory_message(std::size_t requested) const {
  const Stats now = stats();
  const MemoryInfo device = home().memory();
  const std::optional<std::size_t> limit = budget_.limit();
  const char* place = home().is_host() ? "host" : "device";
  std::ostringstream out;
  out << "out of memory on " << device_.to_string() << ": " << format_size(requested) << " ("
      << requested << " bytes) requested from " << spec_ << ", which has "
      << format_size(now.live_bytes) << " live in " << now.allocations - now.deallocations
      << " blocks, " << format_size(now.reserved_bytes) << " reserved, and "
      << (limit ? "a limit of " + format_size(*limit) : "no limit") << ". The " << place << " has "
      << format_size(device.free_bytes) << " free of " << format_size(device.total_bytes) << '.';
  describe_largest_holders(ledger_, out);

  if (requested > device.total_bytes) {
    out << " That is more than the whole " << place << ": check the size, or split the work.";
    return out.str();
  }
  if (const std::size_t held = holds_.bytes()) {
    out << " CUDA graphs hold " << format_size(held) << " until they are destroyed.";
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
