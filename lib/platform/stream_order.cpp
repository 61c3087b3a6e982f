#include "platform/stream_order.hpp"

#include <algorithm>
#include <limits>
#include <unordered_map>

#include "support/lazy.hpp"

namespace quarry::detail {
namespace {

struct Known {
  static Known& get() {
    static constinit Lazy<Known> instance;
    return instance.get();
  }

  Mutex mutex;
  std::unordered_map<CUevent, EarlierWork> before_event;
  std::unordered_map<std::uint64_t, EarlierWork> before_stream;
};

/// A stream's end may go unseen, so a table that has grown large starts again.
template <class Table>
EarlierWork& entry_of(Table& table, typename Table::key_type key) {
  constexpr std::size_t most_entries = 4096;
  if (table.size() == most_entries && !table.contains(key)) table.clear();
  return table[key];
}

}  // namespace

Moment EarlierWork::end_on(std::uint64_t stream) const noexcept {
  const auto part = std::ranges::lower_bound(parts_, stream, {}, &Part::stream);
  return part != parts_.end() && part->stream == stream ? part->end : 0;
}

void EarlierWork::add(std::uint64_t stream, Moment end) {
  constexpr std::size_t most_streams = 64;  // Each record and each wait looks at them all.
  const auto part = std::ranges::lower_bound(parts_, stream, {}, &Part::stream);
  if (part != parts_.end() && part->stream == stream) {
    part->end = std::max(part->end, end);
    return;
  }
  parts_.insert(part, {stream, end});
  if (parts_.size() > most_streams) parts_.erase(std::ranges::min_element(parts_, {}, &Part::end));
}

void EarlierWork::add(const EarlierWork& other) {
  for (const Part& part : other.parts_) add(part.stream, part.end);
}

Moment StreamOrder::now() noexcept {
  const Moment moment = clock;
  return moment != 0 ? moment : ++clock;
}

void StreamOrder::note_record(CUevent event, std::uint64_t stream) {
  Known& known = Known::get();
  const std::scoped_lock lock(known.mutex);
  EarlierWork& work = entry_of(known.before_event, event);
  work = entry_of(known.before_stream, stream);
  work.add(stream, ++clock);
}

void StreamOrder::note_wait(std::uint64_t stream, CUevent event) {
  Known& known = Known::get();
  const std::scoped_lock lock(known.mutex);
  if (const auto found = known.before_event.find(event); found != known.before_event.end())
    entry_of(known.before_stream, stream).add(found->second);
}

void StreamOrder::forget(CUevent event) noexcept {
  Known& known = Known::get();
  const std::scoped_lock lock(known.mutex);
  known.before_event.erase(event);
}

StreamOrder::StreamOrder(const OrderedStream& stream) : kind_(stream.kind) {
  Known& known = Known::get();
  const std::scoped_lock lock(known.mutex);
  if (const auto found = known.before_stream.find(stream.id); found != known.before_stream.end())
    awaited_ = found->second;
}

Moment StreamOrder::end_on(const OrderedStream& other) const noexcept {
  using enum OrderedStream::Kind;
  const bool is_behind_all =
      (kind_ == legacy && other.kind == blocking) || (kind_ == blocking && other.kind == legacy);
  return is_behind_all ? std::numeric_limits<Moment>::max() : awaited_.end_on(other.id);
}

}  // namespace quarry::detail
