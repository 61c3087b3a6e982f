#pragma once

#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <functional>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include <quarry/detail/frameworks.hpp>
#include <quarry/stream.hpp>

#include "statistics.hpp"

namespace quarry::torch {

/// What the extension keeps for one GPU. `mutex` guards all that is not atomic. Neither allocator,
/// and nothing of Python's, is asked for memory under it.
struct alignas(128) DeviceState {
  /// A private pool, such as a graph's, and the streams whose requests go to it for now.
  using Route = std::pair<c10::MempoolId_t, std::function<bool(cudaStream_t)>>;

  [[nodiscard]] bool is_routed(cudaStream_t stream) const {
    return std::ranges::any_of(routes, [&](const Route& route) { return route.second(stream); });
  }

  /// The `Stream` over one of PyTorch's own streams, which last as long as the process. Null for an
  /// external one, which may be destroyed before its tensors.
  [[nodiscard]] const Stream* own_stream(c10::cuda::CUDAStream stream) {
    cudaStream_t handle = stream.stream();
    if (const auto known = streams.find(handle); known != streams.end()) return &known->second;
    // An external stream's ID is its handle.
    if (handle != nullptr && stream.id() == reinterpret_cast<c10::StreamId>(handle)) return nullptr;
    Stream own = detail::framework_stream(detail::Framework::pytorch, stream.device_index(), handle,
                                          detail::StreamLifetime::outlives_its_blocks);
    return &streams.emplace(handle, std::move(own)).first->second;
  }

  std::mutex mutex;
  Statistics statistics;
  std::vector<Route> routes;
  std::unordered_map<cudaStream_t, Stream> streams;
  bool is_started = false;
  double fraction = 1;                      ///< As the user last set it.
  std::atomic<std::size_t> total_bytes{0};  ///< Of the device, once it has been asked.
  std::atomic<double> native_fraction{1};
  std::atomic<bool> uses_native{false};
  std::atomic<bool> lends_pools{false};  ///< Whether a private pool may serve when memory runs out.
};

}  // namespace quarry::torch
