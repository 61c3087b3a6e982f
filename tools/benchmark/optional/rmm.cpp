#include <rmm/aligned.hpp>
#include <rmm/logger.hpp>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "benchmark/peers/peer.hpp"

namespace quarry::bench {
namespace {

using Pool = rmm::mr::pool_memory_resource;
using Arena = rmm::mr::arena_memory_resource;

constexpr std::size_t alignment = rmm::CUDA_ALLOCATION_ALIGNMENT;

template <class Resource>
class Rmm final : public tools::InlinedTarget<Rmm<Resource>> {
 public:
  template <class... Sizes>
  explicit Rmm(const Setup& setup, Sizes... sizes)
      : streams_(setup), resource_(rmm::mr::cuda_memory_resource(), sizes...) {
    // It would log each refusal, and the search for the tightest limit causes many.
    rmm::default_logger().set_level(rapids_logger::level_enum::off);
  }

  void* allocate(std::size_t bytes, std::size_t stream) override {
    return resource_.allocate(cuda::stream_ref(streams_[stream]), bytes, alignment);
  }

  void deallocate(void* pointer, std::size_t bytes, std::size_t stream) override {
    resource_.deallocate(cuda::stream_ref(streams_[stream]), pointer, bytes, alignment);
  }

  [[nodiscard]] std::optional<std::size_t> peak_reserved_bytes() const override {
    if constexpr (std::is_same_v<Resource, Pool>)
      return resource_.pool_size();  // It never shrinks.
    return std::nullopt;
  }

  void replace_stream(std::size_t number, const Stream& stream) override {
    streams_.replace(number, stream);
  }

 private:
  PeerStreams streams_;
  Resource resource_;
};

std::optional<std::size_t> aligned_limit(const Setup& setup) {
  if (!setup.limit) return std::nullopt;
  return rmm::align_up(*setup.limit, alignment);
}

}  // namespace

// Under a limit the pool takes all of it at once: separate pieces would never coalesce.
QUARRY_PEER_ENTRY tools::Target* make_rmm_pool(const Setup& setup) {
  const auto limit = aligned_limit(setup);
  return new Rmm<Pool>(setup, limit.value_or(0), limit);
}

QUARRY_PEER_ENTRY tools::Target* make_rmm_arena(const Setup& setup) {
  return new Rmm<Arena>(setup, aligned_limit(setup));
}

}  // namespace quarry::bench
