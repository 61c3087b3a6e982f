#include <cstdint>
#include <type_traits>

#include "factories/interval.cuh"
#include "factories/philox.cuh"

namespace quarry::detail {
namespace {

// An integer is floor(fraction * choices). With a fraction of only its own width, some values
// would come up twice as often as others, and rejecting draws would stall whole warps. So the
// fraction has 32 more bits, which leaves a bias below 2^-30. They can only add a carry, and are
// worked out only when one is possible: for a small range or a power of two, hardly ever.

/// Integers of up to 32 bits. Those that share a 32-bit word are the digits, in base `span_ + 1`,
/// of one draw.
template <class T>
class ShortIntegers {
 public:
  ShortIntegers(T min, T max, std::uint64_t seed) noexcept
      : philox_(seed), span_(static_cast<T>(max - min)), min_(min) {
    for (unsigned digit = 0; digit < digits; ++digit) word_span_ = word_span_ * (span_ + 1) + span_;
  }

  __host__ __device__ Pack operator()(std::uint64_t counter) const {
    Pack bits = philox_(counter, Purpose::uniform);
    // The choices may number 2^32, which overflows a word, so multiply by one less and add once.
    std::uint64_t draws[4];
    bool near_carry = false;
    for (unsigned i = 0; i < 4; ++i) {
      draws[i] = std::uint64_t{bits.words[i]} * word_span_ + bits.words[i];
      near_carry |= static_cast<std::uint32_t>(draws[i]) > ~word_span_;
    }
    if (near_carry) {
      const Pack more = Philox::more_bits(bits);
      for (unsigned i = 0; i < 4; ++i) {
        const std::uint32_t extra = multiply_high(more.words[i], word_span_);
        draws[i] += extra;
        // One more in the word is one more in the draw, exactly when there was a carry.
        bits.words[i] += static_cast<std::uint32_t>(draws[i]) < extra ? 1 : 0;
      }
    }
    return pack_of<T>([&](unsigned lane) {
      if constexpr (digits == 1) {
        return min_ + static_cast<T>(draws[lane] >> 32U);
      } else {
        std::uint32_t& word = bits.words[lane / digits];
        const std::uint32_t digit = multiply_high(word, span_ + 1);
        word *= span_ + 1;
        return static_cast<T>(min_ + digit);
      }
    });
  }

 private:
  static constexpr unsigned digits = 4 / sizeof(T);

  Philox philox_;
  std::uint32_t span_;
  std::uint32_t min_;
  std::uint32_t word_span_ = 0;  // One less than the choices for all of a word's digits.
};

class LongIntegers {
 public:
  LongIntegers(std::uint64_t min, std::uint64_t max, std::uint64_t seed) noexcept
      : philox_(seed), choices_(max - min + 1), min_(min) {}

  __host__ __device__ Pack operator()(std::uint64_t counter) const {
    const Pack bits = philox_(counter, Purpose::uniform);
    std::uint64_t values[2];
    std::uint32_t until_carry[2];
    for (unsigned i = 0; i < 2; ++i) {
      const __uint128_t product = static_cast<__uint128_t>(long_word(bits, i)) * choices_;
      values[i] = choices_ == 0 ? long_word(bits, i) : static_cast<std::uint64_t>(product >> 64U);
      until_carry[i] = ~static_cast<std::uint32_t>(product >> 32U);
    }
    const auto top = static_cast<std::uint32_t>(choices_ >> 32U);
    if (until_carry[0] + std::uint64_t{1} < top || until_carry[1] + std::uint64_t{1} < top) {
      const Pack more = Philox::more_bits(bits);
      for (unsigned i = 0; i < 2; ++i) {
        values[i] += multiply_high(more.words[2 * i], top) > until_carry[i] ? 1 : 0;
      }
    }
    return pack_of<std::uint64_t>([&](unsigned lane) { return min_ + values[lane]; });
  }

 private:
  Philox philox_;
  std::uint64_t choices_;  // Modulo 2^64.
  std::uint64_t min_;
};

template <class T>
class Reals {
 public:
  Reals(T min, T max, std::uint64_t seed) noexcept : philox_(seed), interval_(min, max) {}

  __host__ __device__ Pack operator()(std::uint64_t counter) const {
    const Pack bits = philox_(counter, Purpose::uniform);
    constexpr unsigned digits = Interval<T>::digits;
    if constexpr (sizeof(T) == 8) {
      return pack_of<T>([&](unsigned i) { return interval_(long_word(bits, i) >> (64 - digits)); });
    } else if constexpr (sizeof(T) == 4) {
      return pack_of<T>([&](unsigned i) { return interval_(bits.words[i] >> (32 - digits)); });
    } else {
      // From 16 bits alone, neighbouring values' shares would differ by a few percent.
      const Pack more = Philox::more_bits(bits);
      return pack_of<T>([&](unsigned i) {
        const unsigned shift = i % 2 * 16;
        return interval_((bits.words[i / 2] >> shift & 0xffffU) << 8U |
                         (more.words[i / 2] >> shift & 0xffU));
      });
    }
  }

 private:
  Philox philox_;
  Interval<T> interval_;
};

template <class T>
using Uniform =
    std::conditional_t<Real<T>, Reals<T>,
                       std::conditional_t<sizeof(T) == 8, LongIntegers, ShortIntegers<T>>>;

}  // namespace

void write_random(const Region& target, const Operands& min_and_max, std::uint64_t seed,
                  std::size_t first, const Stream& stream) {
  visit_number(min_and_max, [&]<class T>(T min, T max) {
    write_elements<T>(target, FromPacks<T, Uniform<T>>{{min, max, seed}, first}, stream);
  });
}

}  // namespace quarry::detail
