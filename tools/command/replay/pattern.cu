#include "command/replay/pattern.hpp"

#include <cuda_runtime.h>

#include <algorithm>

#include <quarry/error.hpp>

namespace quarry::tools {
namespace {

using Word = unsigned long long;

constexpr unsigned threads_per_block = 256;
constexpr std::size_t bytes_per_block = threads_per_block * 4 * sizeof(Word);

__host__ __device__ Word pattern(const PatternBlock& block, std::size_t index) {
  return ((block.number + 1) * 0x9E3779B97F4A7C15ULL) + index;
}

/// Calls `visit(place, value)` for every `stride`th word from `first`, and likewise for the bytes
/// after the last whole word.
template <class Visit>
__host__ __device__ void walk(const PatternBlock& block, std::size_t first, std::size_t stride,
                              Visit& visit) {
  const std::size_t words = block.bytes / sizeof(Word);
  for (std::size_t i = first; i < words; i += stride) {
    visit(static_cast<Word*>(block.pointer)[i], pattern(block, i));
  }
  for (std::size_t i = (words * sizeof(Word)) + first; i < block.bytes; i += stride) {
    visit(static_cast<unsigned char*>(block.pointer)[i], pattern(block, i));
  }
}

struct Write {
  template <class T>
  __host__ __device__ void operator()(T& place, Word value) const {
    place = static_cast<T>(value);
  }
};

struct Compare {
  Word difference = 0;

  template <class T>
  __host__ __device__ void operator()(const T& place, Word value) {
    difference |= place ^ static_cast<T>(value);
  }
};

template <class Visit>
__device__ Visit walk_with_grid(const PatternBlock& block) {
  Visit visit;
  walk(block, (std::size_t{blockIdx.x} * blockDim.x) + threadIdx.x,
       std::size_t{gridDim.x} * blockDim.x, visit);
  return visit;
}

__global__ void write_kernel(PatternBlock block) { walk_with_grid<Write>(block); }

__global__ void check_kernel(PatternBlock block, Word* first_damaged) {
  if (walk_with_grid<Compare>(block).difference != 0) atomicMin(first_damaged, block.number);
}

template <class... Rest>
void launch(void (*kernel)(PatternBlock, Rest...), const Stream& stream, const PatternBlock& block,
            Rest... rest) {
  const DeviceGuard guard(stream.device());
  cudaLaunchConfig_t config{};
  config.gridDim = static_cast<unsigned>(std::min((block.bytes / bytes_per_block) + 1, 1UL << 20));
  config.blockDim = threads_per_block;
  config.stream = stream;
  check_cuda(cudaLaunchKernelEx(&config, kernel, block, rest...), "launching a pattern kernel");
}

}  // namespace

void write_pattern(const PatternBlock& block, const Stream& stream) {
  if (stream.device().is_host()) {
    Write write;
    walk(PatternBlock{block}, 0, 1, write);  // A copy cannot alias the block, so the loop is tight.
  } else {
    launch(write_kernel, stream, block);
  }
}

PatternChecker::PatternChecker(Device device) : device_(device) {
  if (device.is_host()) return;
  const DeviceGuard guard(device);
  void* word = nullptr;
  check_cuda(cudaMalloc(&word, sizeof(Word)), "preparing to verify");
  on_gpu_.reset(word);
  check_cuda(cudaMemset(word, 0xFF, sizeof(Word)), "preparing to verify");
  check_cuda(cudaDeviceSynchronize(), "preparing to verify");
}

void PatternChecker::check(const PatternBlock& block, const Stream& stream) {
  if (device_.is_host()) {
    Compare compare;
    walk(block, 0, 1, compare);
    if (compare.difference != 0) on_host_ = std::min(on_host_, block.number);
  } else {
    launch(check_kernel, stream, block, static_cast<Word*>(on_gpu_.get()));
  }
}

std::optional<std::uint64_t> PatternChecker::first_damaged() const {
  std::uint64_t number = on_host_;
  if (!device_.is_host()) {
    const DeviceGuard guard(device_);
    check_cuda(cudaDeviceSynchronize(), "verifying");
    check_cuda(cudaMemcpy(&number, on_gpu_.get(), sizeof(Word), cudaMemcpyDeviceToHost),
               "verifying");
  }
  return number != none ? std::optional(number) : std::nullopt;
}

void PatternChecker::CudaFree::operator()(void* pointer) const noexcept { cudaFree(pointer); }

}  // namespace quarry::tools
