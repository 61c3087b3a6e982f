// Ordinary CUDA code, with nothing of Quarry in it. It prints the microseconds that an iteration of
// each workload takes, as "name<tab>time". compare.py runs it plainly and under `quarry run`.

#include <cufft.h>
#include <cusolverDn.h>
#include <cusparse.h>
#include <thrust/copy.h>
#include <thrust/device_vector.h>
#include <thrust/iterator/constant_iterator.h>
#include <thrust/reduce.h>
#include <thrust/sort.h>
#include <thrust/tabulate.h>

#include <array>
#include <chrono>
#include <cstdio>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

namespace {

constexpr std::size_t mib = std::size_t{1} << 20U;

/// Every library here numbers its success 0.
template <class Status>
void check(Status status, int line = __builtin_LINE()) {
  if (status != Status{})
    throw std::runtime_error("the call in line " + std::to_string(line) + " failed");
}

template <class T = void>
T* allocate(std::size_t bytes) {
  void* pointer = nullptr;
  check(cudaMalloc(&pointer, bytes));
  return static_cast<T*>(pointer);
}

/// Times `iteration`, which does the work `repeats` times, for at least 60 ms.
template <class Iteration>
void row(const std::string& name, const Iteration& iteration, int repeats = 1) {
  using Clock = std::chrono::steady_clock;
  iteration();
  check(cudaDeviceSynchronize());
  const Clock::time_point start = Clock::now();
  int count = 0;
  for (; count < 3 || Clock::now() - start < std::chrono::milliseconds(60); ++count) iteration();
  check(cudaDeviceSynchronize());
  const std::chrono::duration<double, std::micro> time = Clock::now() - start;
  std::printf("%s\t%g\n", name.c_str(), time.count() / count / repeats);
}

struct Scramble {
  __device__ int operator()(int index) const {
    const unsigned mixed = index * 2654435761U;
    return static_cast<int>((mixed ^ (mixed >> 15U)) % 100'000);
  }
};

void group_by(int count) {
  thrust::device_vector<int> keys(count);
  thrust::device_vector<int> groups(count);
  thrust::device_vector<int> totals(count);
  thrust::tabulate(keys.begin(), keys.end(), Scramble{});
  thrust::sort(keys.begin(), keys.end());
  thrust::reduce_by_key(keys.begin(), keys.end(), thrust::make_constant_iterator(1), groups.begin(),
                        totals.begin());
}

void thrust_rows() {
  for (const int count : {10'000, 1'000'000, 16'000'000}) {
    thrust::device_vector<int> values(count);
    const std::string size = std::to_string(count);
    row("Thrust sort " + size, [&] {
      thrust::tabulate(values.begin(), values.end(), Scramble{});
      thrust::sort(values.begin(), values.end());
    });
    row("Thrust reduce " + size, [&] { thrust::reduce(values.begin(), values.end()); });
    row("Thrust group-by " + size, [&] { group_by(count); });
  }
  std::mt19937 random(1);  // NOLINT(cert-msc*)
  const auto random_sizes = [&] {
    for (int round = 0; round < 100; ++round) group_by(1 + static_cast<int>(random() % 4'000'000));
  };
  row("Thrust group-by, random sizes", random_sizes, 100);
}

void fft_rows() {
  auto* values = allocate<cufftComplex>(64 * mib);
  check(cudaMemset(values, 0, 64 * mib));
  for (const int count : {4096, 1 << 20, 1'000'003}) {
    row("cuFFT plan and run " + std::to_string(count), [&] {
      cufftHandle plan = 0;
      check(cufftPlan1d(&plan, count, CUFFT_C2C, 1));
      check(cufftExecC2C(plan, values, values, CUFFT_FORWARD));
      check(cufftDestroy(plan));
    });
  }
  check(cudaFree(values));
}

__global__ void write_regular_matrix(double* matrix, int side) {
  const int row = static_cast<int>(blockIdx.x);
  for (int column = static_cast<int>(threadIdx.x); column < side;
       column += static_cast<int>(blockDim.x)) {
    matrix[(row * side) + column] = row == column ? side : 1.0 / (1 + row + column);
  }
}

void solver_rows() {
  cusolverDnHandle_t solver = nullptr;
  check(cusolverDnCreate(&solver));
  for (const int side : {256, 2048}) {
    row("cuSOLVER getrf " + std::to_string(side), [&] {
      auto* matrix = allocate<double>(sizeof(double) * side * side);
      write_regular_matrix<<<side, 256>>>(matrix, side);
      int work_size = 0;
      check(cusolverDnDgetrf_bufferSize(solver, side, side, matrix, side, &work_size));
      auto* work = allocate<double>(sizeof(double) * work_size);
      auto* pivots = allocate<int>(sizeof(int) * (side + 1));
      check(cusolverDnDgetrf(solver, side, side, matrix, side, work, pivots, pivots + side));
      int info = 0;
      check(cudaMemcpy(&info, pivots + side, sizeof info, cudaMemcpyDeviceToHost));
      check(info);
      for (void* block : std::initializer_list<void*>{pivots, work, matrix}) check(cudaFree(block));
    });
  }
  check(cusolverDnDestroy(solver));
}

cusparseSpMatDescr_t sparse_matrix(int side, std::size_t entries, void* starts, void* columns,
                                   void* values) {
  cusparseSpMatDescr_t matrix = nullptr;
  check(cusparseCreateCsr(&matrix, side, side, static_cast<std::int64_t>(entries), starts, columns,
                          values, CUSPARSE_INDEX_32I, CUSPARSE_INDEX_32I, CUSPARSE_INDEX_BASE_ZERO,
                          CUDA_R_32F));
  return matrix;
}

void square(cusparseHandle_t handle, cusparseSpMatDescr_t matrix, int side) {
  void* starts = allocate(sizeof(int) * (side + 1));
  cusparseSpMatDescr_t product = sparse_matrix(side, 0, starts, nullptr, nullptr);
  cusparseSpGEMMDescr_t plan = nullptr;
  check(cusparseSpGEMM_createDescr(&plan));
  const auto step = [&](auto function, auto... buffer) {
    const float one = 1;
    const float zero = 0;
    check(function(handle, CUSPARSE_OPERATION_NON_TRANSPOSE, CUSPARSE_OPERATION_NON_TRANSPOSE, &one,
                   matrix, matrix, &zero, product, CUDA_R_32F, CUSPARSE_SPGEMM_DEFAULT, plan,
                   buffer...));
  };
  const auto with_buffer = [&](auto function) {
    std::size_t bytes = 0;
    step(function, &bytes, nullptr);
    void* buffer = allocate(bytes);
    step(function, &bytes, buffer);
    return buffer;
  };
  void* first_buffer = with_buffer(cusparseSpGEMM_workEstimation);
  void* second_buffer = with_buffer(cusparseSpGEMM_compute);
  std::int64_t rows = 0;
  std::int64_t width = 0;
  std::int64_t entries = 0;
  check(cusparseSpMatGetSize(product, &rows, &width, &entries));
  void* columns = allocate(sizeof(int) * entries);
  void* values = allocate(sizeof(float) * entries);
  check(cusparseCsrSetPointers(product, starts, columns, values));
  step(cusparseSpGEMM_copy);
  check(cusparseSpGEMM_destroyDescr(plan));
  check(cusparseDestroySpMat(product));
  for (void* block : {starts, first_buffer, second_buffer, columns, values}) check(cudaFree(block));
}

void sparse_rows() {
  cusparseHandle_t handle = nullptr;
  check(cusparseCreate(&handle));
  for (const int side : {10'000, 500'000}) {
    std::vector<int> host_starts{0};
    std::vector<int> host_columns;
    for (int index = 0; index < side; ++index) {
      for (const int column : {index - 100, index - 1, index, index + 1, index + 100}) {
        if (column >= 0 && column < side) host_columns.push_back(column);
      }
      host_starts.push_back(static_cast<int>(host_columns.size()));
    }
    thrust::device_vector<int> starts = host_starts;
    thrust::device_vector<int> columns = host_columns;
    thrust::device_vector<float> values(columns.size(), 1);
    cusparseSpMatDescr_t matrix = sparse_matrix(side, columns.size(), starts.data().get(),
                                                columns.data().get(), values.data().get());
    row("cuSPARSE SpGEMM " + std::to_string(side), [&] { square(handle, matrix, side); });
    check(cusparseDestroySpMat(matrix));
  }
  check(cusparseDestroy(handle));
}

__global__ void do_nothing() {}

void call_rows() {
  constexpr int repeats = 100;
  const auto calls = [](const std::string& name, const auto& call) {
    const auto repeated = [&] {
      for (int index = 0; index < repeats; ++index) call();
    };
    row(name, repeated, repeats);
  };
  void* kept = allocate(1);  // With no small block live, the driver is 30 times slower for those.
  calls("cudaMalloc pair 4 KiB", [] { check(cudaFree(allocate(4096))); });
  calls("cudaMalloc pair 64 MiB", [] { check(cudaFree(allocate(64 * mib))); });
  row("cudaMalloc pair 16 GiB", [] { check(cudaFree(allocate(16'384 * mib))); });
  std::size_t rising = 64 * mib;
  row("cudaMalloc pair, rising sizes", [&] { check(cudaFree(allocate(rising += 2 * mib))); });

  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  const auto ordered_pairs = [&](const std::string& name, std::size_t bytes, cudaStream_t on) {
    calls("cudaMallocAsync pair" + name, [&] {
      void* block = nullptr;
      check(cudaMallocAsync(&block, bytes, on));
      check(cudaFreeAsync(block, on));
    });
  };
  ordered_pairs(" 1 MiB", mib, stream);
  ordered_pairs(" 64 MiB", 64 * mib, stream);
  cudaStream_t blocking = nullptr;
  check(cudaStreamCreate(&blocking));
  ordered_pairs(", blocking stream", mib, blocking);
  check(cudaStreamDestroy(blocking));
  ordered_pairs(", legacy stream", mib, cudaStreamLegacy);
  std::mt19937 random(2);  // NOLINT(cert-msc*)
  std::vector<void*> blocks(1000);
  const auto replace_one = [&] {
    void*& block = blocks[random() % blocks.size()];
    check(cudaFreeAsync(block, stream));
    check(cudaMallocAsync(&block, 1 + (random() % (std::size_t{256} << (random() % 16))), stream));
  };
  for (int round = 0; round < 30'000; ++round) replace_one();  // Until the pool has grown.
  calls("cudaMallocAsync pair, 1,000 live", replace_one);
  calls("cudaMallocAsync and cudaFree, 1 MiB", [&] {
    void* block = nullptr;
    check(cudaMallocAsync(&block, mib, stream));
    check(cudaFree(block));
  });
  for (void* block : blocks) check(cudaFreeAsync(block, stream));
  calls("a launch", [&] { do_nothing<<<1, 1, 0, stream>>>(); });
  calls("cudaPointerGetAttributes", [&] {
    cudaPointerAttributes attributes{};
    check(cudaPointerGetAttributes(&attributes, kept));
  });
  check(cudaStreamDestroy(stream));
  check(cudaFree(kept));
}

/// With its default release threshold, the driver's pool gives its memory back at each wait.
void ordered_rounds() {
  cudaStream_t stream = nullptr;
  cudaEvent_t event = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  const auto use_blocks = [&](std::size_t count, std::size_t bytes) {
    std::vector<void*> blocks(count);
    for (void*& block : blocks) check(cudaMallocAsync(&block, bytes, stream));
    check(cudaMemsetAsync(blocks.back(), 1, bytes, stream));
    for (void* block : blocks) check(cudaFreeAsync(block, stream));
  };
  for (const std::size_t count : {1, 512}) {
    row("a wait after " + std::to_string(count) + " x " + std::to_string(512 / count) + " MiB",
        [&] {
          use_blocks(count, 512 * mib / count);
          check(cudaStreamSynchronize(stream));
        });
  }
  row("an event after 64 MiB", [&] {
    use_blocks(1, 64 * mib);
    check(cudaEventRecord(event, stream));
  });
  check(cudaEventDestroy(event));
  check(cudaStreamDestroy(stream));
}

/// One stream fills blocks and another frees them. Events keep it at most two blocks ahead.
void pipeline_rows() {
  std::array<cudaStream_t, 2> streams{};
  std::array<cudaEvent_t, 3> events{};
  for (cudaStream_t& stream : streams)
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  for (cudaEvent_t& event : events) check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  const auto hand_over = [&] {
    check(cudaEventRecord(events[2], streams[0]));
    check(cudaStreamWaitEvent(streams[1], events[2]));
  };
  const auto pipeline = [&](const std::string& name, const auto& next_size) {
    constexpr int blocks = 200;
    const auto all_blocks = [&] {
      for (int index = 0; index < blocks; ++index) {
        const std::size_t bytes = next_size();
        void* block = nullptr;
        check(cudaStreamWaitEvent(streams[0], events.at(index % 2)));
        check(cudaMallocAsync(&block, bytes, streams[0]));
        check(cudaMemsetAsync(block, 1, bytes, streams[0]));
        hand_over();
        check(cudaMemsetAsync(block, 2, bytes, streams[1]));
        check(cudaFreeAsync(block, streams[1]));
        check(cudaEventRecord(events.at(index % 2), streams[1]));
      }
    };
    row("a pipeline of " + name, all_blocks, blocks);
  };
  pipeline("256 KiB", [] { return mib / 4; });
  pipeline("256 MiB", [] { return 256 * mib; });
  std::mt19937 random(3);  // NOLINT(cert-msc*)
  pipeline("random sizes", [&] { return 1 + (random() % (256 * mib >> (random() % 8))); });
  row("an event and a wait for it", hand_over);
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  for (cudaStream_t stream : streams) check(cudaStreamDestroy(stream));
}

}  // namespace

int main(int argc, char** /*argv*/) try {
  // With an argument it only starts and ends, for the caller to time.
  check(cudaFree(allocate(1)));
  if (argc > 1) return 0;
  thrust_rows();
  fft_rows();
  solver_rows();
  sparse_rows();
  call_rows();
  ordered_rounds();
  pipeline_rows();
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
