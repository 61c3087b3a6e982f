#include <cstdint>
#include <numeric>
#include <string>
#include <utility>

#include <quarry/detail/checks.hpp>
#include <quarry/error.hpp>

#include "platform/stream_state.hpp"
#include "support/format.hpp"

namespace quarry::detail {
namespace {

template <class... Values>
[[noreturn]] void reject(fmt::format_string<Values...> message, Values&&... values) {
  throw InvalidArgument(fmt::format(message, std::forward<Values>(values)...));
}

std::string shape_of(const Region& region, std::size_t element_bytes) {
  const std::string text = fmt::format("{} x {}", region.width / element_bytes, region.height);
  return region.depth == 1 ? text : fmt::format("{} x {}", text, region.depth);
}

}  // namespace

std::size_t checked_bytes(std::size_t count, std::size_t each) {
  // No object is larger than the largest difference of pointers, so two sizes can safely be added.
  std::ptrdiff_t bytes = 0;
  if (!__builtin_mul_overflow(count, each, &bytes)) return static_cast<std::size_t>(bytes);
  reject("the size overflows: {} times {} bytes", count, each);
}

std::size_t padded_pitch(std::size_t width, std::size_t element_bytes, std::size_t alignment) {
  if (alignment == 0) throw InvalidArgument("the alignment of a row must not be 0");
  const std::size_t unit =
      checked_bytes(alignment / std::gcd(alignment, element_bytes), element_bytes);
  return checked_bytes((checked_bytes(width, element_bytes) + unit - 1) / unit, unit);
}

void check_pitch(std::size_t pitch, std::size_t least, std::size_t multiple_of) {
  if (pitch >= least && (multiple_of == 0 || pitch % multiple_of == 0)) return;
  reject("a pitch of {} bytes cannot work: it must be at least {} and a multiple of {}", pitch,
         least, multiple_of);
}

void check_range(std::size_t offset, std::size_t count, std::size_t size) {
  if (offset <= size && count <= size - offset) return;
  if (count == 1) reject("out of range: index {}, where the size is {}", offset, size);
  reject("out of range: {} from index {} on, where the size is {}", count, offset, size);
}

void check_pointer(const void* data, std::size_t count, std::size_t alignment) {
  if (count == 0) return;
  if (data == nullptr) throw InvalidArgument("the pointer is null, but the size is not 0");
  if (reinterpret_cast<std::uintptr_t>(data) % alignment == 0) return;
  reject("the pointer is not aligned to the {} bytes that its type needs", alignment);
}

void check_whole_elements(std::size_t bytes, std::size_t element_bytes) {
  if (bytes % element_bytes == 0) return;
  reject("{} bytes are not a whole number of {}-byte elements", bytes, element_bytes);
}

void check_same_count(std::size_t target, std::size_t source, const char* things) {
  if (target == source) return;
  reject("the sizes differ: the target has {} {} and the source has {}", target, things, source);
}

void check_same_shape(const Region& target, const Region& source, std::size_t element_bytes) {
  if (target.same_shape(source)) return;
  reject("the shapes differ: the target is {} and the source is {}",
         shape_of(target, element_bytes), shape_of(source, element_bytes));
}

void check_takes_work(const Stream& stream) { require_usable(stream); }

}  // namespace quarry::detail
