#include <cmath>
#include <cstdint>
#include <type_traits>

#include <quarry/detail/elementwise.hpp>

#include "factories/numbers.cuh"

namespace quarry::detail {
namespace {

template <class T>
struct IntegerSteps {
  using Word = std::conditional_t<sizeof(T) == 8, std::uint64_t, std::uint32_t>;

  __host__ __device__ T operator()(std::size_t index) const {
    return static_cast<T>(first + static_cast<Word>(index) * step);
  }

  Word first;
  Word step;
};

__host__ __device__ bool is_odd(double value) { return (bits_as<std::uint64_t>(value) & 1U) != 0; }

/// a * b + c if that is a double, and else whichever neighbour has an odd last bit. Rounding this
/// to a narrower type gives what rounding the exact value would, which an ordinary `fma` does not.
__host__ __device__ double fma_to_odd(double a, double b, double c) {
#ifdef __CUDA_ARCH__
  const double below = __fma_rd(a, b, c);
  const double above = __fma_ru(a, b, c);
  return is_odd(below) ? below : above;
#else
  const double nearest = std::fma(a, b, c);
  if (is_odd(nearest)) return nearest;
  // The host has no cheap directed rounding, so it finds the error of `nearest` (Boldo and Muller).
  const auto sum_error = [](double x, double y) {
    const double y_part = (x + y) - x;
    return (x - ((x + y) - y_part)) + (y - y_part);
  };
  const double product = std::fma(a, b, 0.0);
  const double product_error = std::fma(a, b, -product);
  const double tail = c + product_error;
  const double error =
      (((product + tail) - nearest) + sum_error(product, tail)) + sum_error(c, product_error);
  return error == 0 ? nearest : std::nextafter(nearest, error * HUGE_VAL);
#endif
}

template <class T>
struct RealSteps {
  using MakesPacks = void;

  __host__ __device__ T operator()(std::size_t index) const {
    return at(static_cast<double>(index));
  }

  /// Converts one index and adds to it: a conversion costs a GPU four times what a sum does.
  [[nodiscard]] __host__ __device__ Pack pack(std::size_t index) const {
    const auto base = static_cast<double>(index);
    return pack_of<T>([&](unsigned lane) { return at(base + lane); });
  }

  [[nodiscard]] __host__ __device__ T at(double index) const {
    // A double holds exactly every such sum of halves that is not too large for a half.
    if constexpr (std::is_same_v<T, double> || std::is_same_v<T, __half>) {
      return static_cast<T>(std::fma(index, step, first));
    } else {
      return static_cast<T>(fma_to_odd(index, step, first));
    }
  }

  double first;
  double step;
};

}  // namespace

void write_ascending(const Region& target, const Operands& first_and_step, const Stream& stream) {
  visit_number(first_and_step, [&]<class T>(T first, T step) {
    if constexpr (Real<T>) {
      const RealSteps<T> steps{static_cast<ComputeType<T>>(first),
                               static_cast<ComputeType<T>>(step)};
      write_elements<T>(target, steps, stream);
    } else {
      write_elements<T>(target, IntegerSteps<T>{first, step}, stream);
    }
  });
}

}  // namespace quarry::detail
