#include <cstdint>
#include <numeric>
#include <string>

#include <quarry/detail/checks.hpp>
#include <quarry/error.hpp>

#include "platform/stream_state.hpp"

namespace quarry::detail {
namespace {

using std::to_string;

std::string shape_of(const Region& region, std::size_t element_bytes) {
  std::string text = to_string(region.width / element_bytes) + " x " + to_string(region.height);
  return region.depth == 1 ? text : text + " x " + to_string(region.depth);
}

}  // namespace

std::size_t checked_bytes(std::size_t count, std::size_t each) {
  // No object is larger than the largest difference of pointers, so two sizes can safely be added.
  std::ptrdiff_t bytes = 0;
  if (!__builtin_mul_overflow(count, each, &bytes)) return static_cast<std::size_t>(bytes);
  throw InvalidArgument("the size overflows: " + to_string(count) + " times " + to_string(each) +
                        " bytes");
}

std::size_t padded_pitch(std::size_t width, std::size_t element_bytes, std::size_t alignment) {
  if (alignment == 0) throw InvalidArgument("the alignment of a row must not be 0");
  const std::size_t unit =
      checked_bytes(alignment / std::gcd(alignment, element_bytes), element_bytes);
  return checked_bytes((checked_bytes(width, element_bytes) + unit - 1) / unit, unit);
}

void check_pitch(std::size_t pitch, std::size_t least, std::size_t multiple_of) {
  if (pitch >= least && (multiple_of == 0 || pitch % multiple_of == 0)) return;
  throw InvalidArgument("a pitch of " + to_string(pitch) +
                        " bytes cannot work: it must be at least " + to_string(least) +
                        " and a multiple of " + to_string(multiple_of));
}

void check_range(std::size_t offset, std::size_t count, std::size_t size) {
  if (offset <= size && count <= size - offset) return;
  const std::string wanted = count == 1
                                 ? "index " + to_string(offset)
                                 : to_string(count) + " from index " + to_string(offset) + " on";
  throw InvalidArgument("out of range: " + wanted + ", where the size is " + to_string(size));
}

void check_pointer(const void* data, std::size_t count, std::size_t alignment) {
  if (count == 0) return;
  if (data == nullptr) throw InvalidArgument("the pointer is null, but the size is not 0");
  if (reinterpret_cast<std::uintptr_t>(data) % alignment == 0) return;
  throw InvalidArgument("the pointer is not aligned to the " + to_string(alignment) +
                        " bytes that its type needs");
}

void check_whole_elements(std::size_t bytes, std::size_t element_bytes) {
  if (bytes % element_bytes == 0) return;
  throw InvalidArgument(to_string(bytes) + " bytes are not a whole number of " +
                        to_string(element_bytes) + "-byte elements");
}

void check_same_count(std::size_t target, std::size_t source, const char* things) {
  if (target == source) return;
  throw InvalidArgument("the sizes differ: the target has " + to_string(target) + " " + things +
                        " and the source has " + to_string(source));
}

void check_same_shape(const Region& target, const Region& source, std::size_t element_bytes) {
  if (target.same_shape(source)) return;
  throw InvalidArgument("the shapes differ: the target is " + shape_of(target, element_bytes) +
                        " and the source is " + shape_of(source, element_bytes));
}

void check_takes_work(const Stream& stream) { require_usable(stream); }

}  // namespace quarry::detail
