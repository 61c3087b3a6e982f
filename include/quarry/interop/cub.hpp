#pragma once

#include <quarry/detail/needs_cpp20.hpp>
#ifdef QUARRY_DETAIL_HAS_CPP20

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include <quarry/context.hpp>
#include <quarry/detail/gpu_source.hpp>

namespace quarry {

/// Queues one of CUB's device-wide algorithms on the context's stream, with temporary storage from
/// its allocator. It does not wait.
///
/// `call(storage, bytes, stream)` passes its arguments on to CUB and returns CUB's status. It is
/// called twice, with the context's GPU current: to learn the size, and to do the work. Throws
/// `CudaError` if either fails, and `InvalidArgument` for the host device.
template <class Call>
  requires std::is_invocable_r_v<cudaError_t, Call&, void*, std::size_t&, cudaStream_t>
void run_cub(const Context& context, Call&& call) {
  const detail::GpuSource source(context, "CUB");
  const DeviceGuard guard(context.device());
  std::size_t bytes = 0;
  check_cuda(call(static_cast<void*>(nullptr), bytes, source.stream.get()),
             "sizing CUB's temporary storage");
  // An empty buffer is null, which CUB would take for a second query of the size.
  const ByteBuffer storage = context.allocate<std::byte>(std::max<std::size_t>(bytes, 1));
  check_cuda(call(static_cast<void*>(storage.data()), bytes, source.stream.get()),
             "running a CUB algorithm");
}

}  // namespace quarry

#endif
