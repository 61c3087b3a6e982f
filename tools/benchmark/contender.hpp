#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <quarry/device.hpp>
#include <quarry/stream.hpp>

#include "command/replay/target.hpp"

namespace quarry::bench {

/// What a new allocator is made for.
struct Setup {
  std::vector<Stream> streams;
  std::optional<std::size_t> limit{};  ///< Only for a contender that `has_limit`.

  [[nodiscard]] Device device() const { return streams.front().device(); }
};

/// Makes a peer, for the caller to own. It has a plain pointer so that it can have C linkage.
using MakeTarget = tools::Target*(const Setup&);

/// An allocator in the benchmark: a row of its tables.
struct Contender {
  std::string name;
  std::string spec{};  ///< Quarry's spec; empty for a peer.
  tools::Handles handles = tools::Handles::shared;
  MakeTarget* make_peer = nullptr;  ///< For a peer that comes with CUDA.
  std::string module{};             ///< For an optional one: the file that holds it,
  std::string function{};           ///< and its `MakeTarget` there.
  bool has_limit = true;            ///< Whether it can be told how much memory to stay within.
  bool slow = false;                ///< Whether a whole trace takes it seconds.
  bool grows = true;                ///< Whether it reserves memory only as it needs it.
  bool outlives_streams = true;     ///< Whether a stream that it has served may be destroyed.
  bool main = true;  ///< Whether it also runs the services, drift and the other long workloads.

  [[nodiscard]] bool peer() const { return spec.empty(); }

  /// Loads an optional peer into this process. Returns why not, if it is not to be had.
  [[nodiscard]] std::optional<std::string> load();

  /// A new allocator with nothing cached.
  [[nodiscard]] std::unique_ptr<tools::Target> make(const Setup& setup) const;
};

/// The names of the rows that goals refer to.
namespace rows {
inline constexpr const char* pool = "pool";
inline constexpr const char* bare_pool = "pool-bare-stream";
inline constexpr const char* lasting_pool = "pool-lasting-streams";
inline constexpr const char* async = "async";
inline constexpr const char* direct = "direct";
inline constexpr const char* cuda_malloc = "cudaMalloc";
inline constexpr const char* cuda_malloc_async = "cudaMallocAsync";
inline constexpr const char* rmm_pool = "rmm-pool";
inline constexpr const char* pytorch_expandable = "pytorch-expandable";
}  // namespace rows

/// Every contender that can run on `device`.
[[nodiscard]] std::vector<Contender> all_contenders(Device device);

/// The contender of that name, or else Quarry with `name` as its spec.
[[nodiscard]] Contender find_contender(const std::string& name);

}  // namespace quarry::bench
