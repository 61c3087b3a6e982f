#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <ranges>
#include <type_traits>
#include <vector>

#include <quarry/detail/export.hpp>
#include <quarry/detail/region.hpp>

namespace quarry::detail {

/// How far a transfer has got by the time its call returns.
enum class Until : std::uint8_t {
  queued,          ///< It is in the stream. Pageable memory has been read or written already.
  source_is_free,  ///< The source may change, whatever kind of memory it is.
  finished,        ///< It is over.
};

/// Copies `source` to `target`, which has the same shape, in `stream`'s order.
QUARRY_API void transfer(const Region& target, const Region& source, const Stream& stream,
                         Until until);

/// A range whose elements are `T`s side by side.
template <class Range, class T>
concept ArrayOf = std::ranges::contiguous_range<Range> && std::ranges::sized_range<Range> &&
                  std::is_same_v<std::ranges::range_value_t<Range>, T>;

/// `T`, or the type of the range's elements if that is `void`.
template <class T, class Range>
using Uploaded = std::conditional_t<std::is_void_v<T>, std::ranges::range_value_t<Range>, T>;

/// Uninitialised elements on the host, on their way to or from a device. Unlike a vector it takes
/// `bool`, and types with no default constructor.
template <class T>
class HostArray {
 public:
  explicit HostArray(std::size_t count)
      : slots_(std::make_unique_for_overwrite<Slot[]>(count)), count_(count) {}

  [[nodiscard]] T* begin() const noexcept { return reinterpret_cast<T*>(slots_.get()); }
  [[nodiscard]] T* end() const noexcept { return begin() + count_; }
  [[nodiscard]] Region region() const noexcept { return Region::flat(begin(), count_ * sizeof(T)); }

 private:
  struct Slot {
    alignas(T) std::byte bytes[sizeof(T)];
  };

  std::unique_ptr<Slot[]> slots_;
  std::size_t count_;
};

/// The elements of `source`, which has a home, once the work queued there is done.
template <class T>
std::vector<T> download(const Region& source) {
  const std::size_t count = source.bytes() / sizeof(T);
  if constexpr (std::is_default_constructible_v<T> && !std::is_same_v<T, bool>) {
    std::vector<T> values(count);
    transfer(Region::flat(values.data(), source.bytes()), source, *source.home, Until::finished);
    return values;
  } else {
    const HostArray<T> values(count);
    transfer(values.region(), source, *source.home, Until::finished);
    return std::vector<T>(values.begin(), values.end());
  }
}

}  // namespace quarry::detail
