// A value of any type is a repeating pattern of bytes, so three kernels serve them all.

#include <algorithm>
#include <bit>
#include <cstdint>

#include <quarry/detail/elementwise.hpp>
#include <quarry/detail/factories.hpp>
#include <quarry/detail/ownership.hpp>
#include <quarry/detail/transfer.hpp>

#include "buffers/copy_engine.hpp"

namespace quarry::detail {
namespace {

using Byte = std::uint8_t;

/// The pack that starts `phase` bytes into a run of copies of `value`.
Pack pack_from(const Byte* value, std::size_t period, std::size_t phase) {
  Byte bytes[pack_bytes];
  for (std::size_t i = 0; i < pack_bytes; ++i) bytes[i] = value[(phase + i) % period];
  return std::bit_cast<Pack>(bytes);
}

/// A value for which every pack has the same bytes.
struct Constant {
  using MakesPacks = void;

  __host__ __device__ Byte operator()(std::size_t index) const {
    return static_cast<Byte>(pattern.words[index / 4 % 4] >> (index % 4 * 8));
  }
  [[nodiscard]] __host__ __device__ Pack pack(std::size_t /*first*/) const { return pattern; }

  Pack pattern;
};

/// A short value. The pack that starts at each of its bytes is passed as a kernel parameter.
struct Periodic {
  using MakesPacks = void;
  static constexpr std::size_t longest = 64;

  __host__ __device__ Byte operator()(std::size_t index) const {
    return static_cast<Byte>(pack(index).words[0]);
  }
  [[nodiscard]] __host__ __device__ Pack pack(std::size_t first) const {
    return by_phase[first % period];
  }

  Pack by_phase[longest];
  std::size_t period;
};

/// A value of any length, read from the target's first element.
struct FromFirstElement {
  using MakesPacks = void;

  __host__ __device__ Byte operator()(std::size_t index) const { return value[index % period]; }
  [[nodiscard]] __host__ __device__ Pack pack(std::size_t first) const {
    const std::size_t phase = first % period;
    return pack_of<Byte>([&](unsigned lane) {
      return value[phase + lane < period ? phase + lane : phase + lane - period];
    });
  }

  const Byte* value;
  std::size_t period;
};

bool is_same_in_every_pack(const Region& target, std::size_t period) {
  const std::size_t starts =
      reinterpret_cast<std::uintptr_t>(target.data) | target.row_pitch | target.slice_pitch;
  return pack_bytes % period == 0 && starts % period == 0;
}

}  // namespace

void write_copies(const Region& target, const void* value, std::size_t value_bytes,
                  const Stream& stream) {
  if (target.bytes() == 0) return;
  const auto* bytes = static_cast<const Byte*>(value);
  const bool one_byte = std::equal(bytes + 1, bytes + value_bytes, bytes);
  const std::size_t period = one_byte ? 1 : value_bytes;

  if (is_same_in_every_pack(target, period)) {
    write_elements<Byte>(target, Constant{pack_from(bytes, period, 0)}, stream);
  } else if (period <= Periodic::longest) {
    Periodic periodic{.by_phase = {}, .period = period};
    for (std::size_t phase = 0; phase < period; ++phase) {
      periodic.by_phase[phase] = pack_from(bytes, period, phase);
    }
    write_elements<Byte>(target, periodic, stream);
  } else {
    // The kernel rewrites the first element with the bytes it already holds, which harms no reader.
    transfer(Region::flat(target.data, period, target.own_stream), Region::flat(value, period),
             &stream, Until::source_is_free);
    write_elements<Byte>(
        target, FromFirstElement{reinterpret_cast<const Byte*>(target.data), period}, stream);
  }
}

void fill_in_place(const Region& target, const void* value, std::size_t value_bytes) {
  if (target.bytes() == 0) return;
  require_present(target);
  write_copies(target, value, value_bytes, *target.own_stream);
}

}  // namespace quarry::detail
