// cuBLAS and NCCL on pool buffers, with their examples from docs/interop.md. They have a program of
// their own, so that the other tests start on a machine that lacks either library.

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <gtest/gtest.h>

#include <quarry/context.hpp>

#include "harness/gpu_count.hpp"

#ifdef QUARRY_HAS_CUBLAS
#include <cublas_v2.h>
#endif
#ifdef QUARRY_HAS_NCCL
#include <nccl.h>
#endif

namespace {

/// Both libraries return zero for success.
[[maybe_unused]] void check(int status) {
  if (status != 0) throw std::runtime_error("a call returned " + std::to_string(status));
}

class OnPoolBuffers : public ::testing::Test {
 protected:
  void SetUp() override {
    if (quarry::test::gpu_count() == 0) GTEST_SKIP() << "needs a GPU";
    unsetenv("QUARRY_ALLOCATOR");
  }
};

TEST_F(OnPoolBuffers, CublasMultipliesMatrices) {
#ifdef QUARRY_HAS_CUBLAS
  constexpr int n = 2048;  // A matrix spans several of the pool's chunks.
  const quarry::Context ctx = quarry::Context::create(0);
  cublasHandle_t handle = nullptr;
  check(cublasCreate(&handle));

  auto a = ctx.fill(n * n, 2.0F);
  auto b = ctx.fill(n * n, 3.0F);
  auto c = ctx.allocate<float>(n * n);
  const float one = 1;
  const float zero = 0;
  check(cublasSetStream(handle, ctx.stream()));
  check(cublasSgemm(handle, CUBLAS_OP_N, CUBLAS_OP_N, n, n, n, &one, a.data(), n, b.data(), n,
                    &zero, c.data(), n));

  EXPECT_EQ(c.allocator()->spec(), "pool");
  EXPECT_TRUE(c.to_host() == std::vector<float>(n * n, 6.0F * n));
  check(cublasDestroy(handle));
#else
  GTEST_SKIP() << "needs cuBLAS";
#endif
}

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  quarry::check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault),
                     name);
  return reinterpret_cast<Function*>(function);
}

TEST_F(OnPoolBuffers, RdmaCanBeUsedWhereTheDeviceAllows) {
  const auto buffer = quarry::Context::create(0).allocate<char>(1000);
  int is_allowed = 0;
  ASSERT_EQ(driver_function<decltype(cuDeviceGetAttribute)>("cuDeviceGetAttribute")(
                &is_allowed, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0),
            CUDA_SUCCESS);
  if (is_allowed == 0) GTEST_SKIP() << "needs a GPU that has RDMA for virtual memory";
  int is_capable = 0;
  ASSERT_EQ(driver_function<decltype(cuPointerGetAttribute)>("cuPointerGetAttribute")(
                &is_capable, CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE,
                reinterpret_cast<CUdeviceptr>(buffer.data())),
            CUDA_SUCCESS);
  EXPECT_NE(is_capable, 0);
}

TEST_F(OnPoolBuffers, NcclReducesAndRegistersOverOneRank) {
#ifdef QUARRY_HAS_NCCL
  constexpr std::size_t count = 5'000'000;
  constexpr int ranks = 1;
  constexpr int rank = 0;
  constexpr int local_rank = 0;
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  ncclUniqueId id{};
  check(ncclGetUniqueId(&id));

  quarry::check_cuda(cudaSetDevice(local_rank), "choosing this rank's GPU");
  const quarry::Context ctx = quarry::Context::create(local_rank);
  ncclComm_t communicator = nullptr;
  check(ncclCommInitRank(&communicator, ranks, id, rank));

  auto gradient = ctx.ascending<float>(count);
  auto sum = ctx.allocate<float>(count);
  check(ncclAllReduce(gradient.data(), sum.data(), count, ncclFloat, ncclSum, communicator,
                      ctx.stream()));

  EXPECT_EQ(sum.allocator()->spec(), "pool");
  EXPECT_TRUE(sum.to_host() == gradient.to_host());

  const auto registered = ctx.allocate_shareable<float>(count);
  void* registration = nullptr;
  check(ncclCommRegister(communicator, registered.data(), registered.size_bytes(), &registration));
  check(ncclAllReduce(gradient.data(), registered.data(), count, ncclFloat, ncclSum, communicator,
                      ctx.stream()));
  EXPECT_TRUE(registered.to_host() == gradient.to_host());
  check(ncclCommDeregister(communicator, registration));
  check(ncclCommDestroy(communicator));
#else
  GTEST_SKIP() << "needs NCCL";
#endif
}

}  // namespace
