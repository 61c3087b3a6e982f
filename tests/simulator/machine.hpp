#pragma once

#include <cuda.h>

#include <array>
#include <bitset>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "simulator/address_space.hpp"
#include "simulator/contents.hpp"
#include "simulator/handles.hpp"
#include "simulator/schedule.hpp"
#include "simulator/simulator.hpp"

// The simulated machine's state. All of it is guarded by `Lock`.
namespace quarry::sim {

using DeviceSet = std::bitset<device_count>;

/// A device and its primary context.
struct Gpu {
  int ordinal = 0;
  std::uint64_t context_id = 0;  ///< Zero before the first use and after a reset.
  CUresult sticky_error = CUDA_SUCCESS;
  std::size_t used_bytes = 0;
  std::size_t foreign_bytes = 0;    ///< Held by other processes.
  std::size_t evictable_bytes = 0;  ///< Free, but `cuMemGetInfo` does not say so.
  DeviceSet open_to;                ///< The peers that may touch its `cudaMalloc` memory.
  Clock all_work;
  Clock blocking_work;  ///< What the legacy stream waits for.
  Clock awaited_work;   ///< What every stream waits for, through `cuCtxWaitEvent`.
  unsigned context_flags = 0;
  CUmemoryPool default_pool = nullptr;

  [[nodiscard]] bool has_virtual_memory() const { return ordinal < device_without_virtual_memory; }
  [[nodiscard]] bool has_memory_pools() const { return ordinal != device_with_malloc_only; }
  [[nodiscard]] bool is_peer_of(const Gpu& other) const { return ordinal + other.ordinal == 1; }
  [[nodiscard]] std::size_t free_bytes() const { return device_bytes - used_bytes - foreign_bytes; }
};

/// A green context, or one from `cuCtxCreate`. Only its stream 0 is simulated.
struct OtherContext {
  Gpu* gpu = nullptr;
  std::uint64_t id = 0;
  bool is_green = false;
};

/// Counts some of a device's memory as used for as long as it lives.
class UsedMemory {
 public:
  explicit UsedMemory(Gpu& gpu) : gpu_(&gpu) {}
  ~UsedMemory() { gpu_->used_bytes -= bytes_; }

  UsedMemory(const UsedMemory&) = delete;
  UsedMemory& operator=(const UsedMemory&) = delete;

  /// Fails the call if the device has not enough left.
  void resize(std::size_t bytes);

  [[nodiscard]] Gpu& gpu() const { return *gpu_; }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  Gpu* gpu_;
  std::size_t bytes_ = 0;
};

/// A piece of physical memory.
struct Storage {
  /// A use by work that may still be pending.
  struct Use {
    WorkId work_id;
    CUdeviceptr mapping = 0;
    std::size_t begin = 0;
    std::size_t end = 0;
    bool writes = false;
  };

  Storage(Gpu& gpu, std::size_t size) : memory(gpu), contents(size) {}

  [[nodiscard]] bool is_host_chunk() const {
    return properties.location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
  }

  static inline std::uint64_t last_id = 0;

  std::uint64_t id = ++last_id;
  bool syncs_memops = false;
  UsedMemory memory;
  Contents contents;
  std::shared_ptr<std::uint8_t> on_host;  ///< Replaces `contents` for host-visible memory.
  std::vector<Use> uses;
  CUmemAllocationProp properties{};  ///< For virtual memory.
};

/// A stream-ordered memory pool. It models the amounts, and leaves placement to `AddressSpace`.
struct MemoryPool {
  explicit MemoryPool(Gpu& gpu) : reserved(gpu) { open_to.set(gpu.ordinal); }

  UsedMemory reserved;
  DeviceSet open_to;
  std::size_t max_bytes = device_bytes;
  std::uint64_t release_threshold = 0;
  /// They can be read and set, and have no effect.
  std::map<CUmemPool_attribute, int> reuse_rules{
      {CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES, 1},
      {CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, 1},
      {CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 1}};
  std::uint64_t used = 0;
  /// The frees that the host has not waited for through their streams, with their sizes.
  std::vector<std::pair<WorkId, std::size_t>> unseen_frees;
  std::uint64_t peak_used = 0;
  std::uint64_t peak_reserved = 0;
};

/// Storage at an address.
struct Mapping {
  enum class Origin : std::uint8_t { malloc, memory_pool, virtual_memory, pinned, managed };

  Origin origin = Origin::malloc;
  std::shared_ptr<Storage> storage;
  std::shared_ptr<MemoryPool> pool{};
  DeviceSet open_to{};      ///< For virtual memory: who may read and write it,
  DeviceSet readable_by{};  ///< and who may only read it.

  [[nodiscard]] std::size_t size() const { return storage->contents.size(); }
};

/// A CUDA array. Its elements lie end to end, in an allocation whose address no program sees.
struct Array {
  Gpu* gpu = nullptr;
  CUdeviceptr address = 0;
  cudaChannelFormatDesc format{};
  cudaExtent extent{};  ///< As it was asked for, with 0 for a dimension that it lacks.
  unsigned flags = 0;

  [[nodiscard]] std::size_t element_bytes() const {
    return static_cast<std::size_t>(format.x + format.y + format.z + format.w) / 8;
  }
};

/// A range of device memory that some work touches.
struct Access {
  CUdeviceptr address = 0;
  std::size_t size = 0;
  bool writes = false;
  bool by_copy_engine = false;  ///< Copies cross devices without peer access.
};

/// The storage behind an `Access`, as it was mapped when the work was queued.
struct View {
  struct Part {
    std::shared_ptr<Storage> storage;
    CUdeviceptr mapping = 0;
    std::size_t offset = 0;
    std::size_t size = 0;
  };

  std::vector<Part> parts;
  std::size_t size = 0;

  [[nodiscard]] Contents load() const;
  void store(const Contents& contents) const;
};

/// A kernel, copy or memset. Its effect is given a view for each access.
struct Work {
  std::vector<Access> accesses{};
  std::function<void(std::span<const View>)> effect{};
  std::chrono::nanoseconds duration = std::chrono::microseconds(1);
};

/// A reference to a user object, whose destructor is queued when the last one is dropped.
using UserReference = std::shared_ptr<void>;

struct UserObject {
  std::weak_ptr<void> any;
  std::vector<UserReference> owned;  ///< The references that the program itself holds.
};

/// Captured work. It is replayed in the order of capture, so races inside a graph go unseen.
struct Graph {
  std::vector<Work> nodes;
  std::vector<UserReference> user_objects;
};

/// A capture sequence.
struct Capture {
  std::uint64_t id = 0;
  std::uint64_t thread = 0;
  std::uint64_t origin = 0;  ///< The ID of the stream that began it.
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  CUgraph graph = nullptr;
  bool invalidated = false;
  bool ended = false;
  /// Those of each captured node. A node's handle is the address of its entry.
  std::list<std::vector<CUgraphNode>> dependencies{};
};

/// A point in a stream's work: inside a capture, or else among real work.
struct Position {
  Clock clock;
  std::shared_ptr<Capture> capture;
  std::set<std::size_t> nodes;            ///< The captured nodes that come before it.
  std::vector<CUgraphNode> dependencies;  ///< Those that the next node depends on directly.
};

struct Stream {
  enum class Kind : std::uint8_t { legacy, blocking, non_blocking };

  Gpu* gpu = nullptr;
  std::uint64_t id = 0;
  Kind kind = Kind::non_blocking;
  Position position{};
};

struct Event {
  Gpu* gpu = nullptr;
  bool timed = false;
  bool recorded = false;
  std::uint64_t stream = 0;  ///< The ID of the one that it was recorded on.
  Position position{};
};

struct Machine {
  Machine() {
    for (int ordinal = 0; Gpu& gpu : gpus) gpu.ordinal = ordinal++;
  }

  std::uint64_t next_id() { return ++last_id; }

  std::mutex mutex;
  std::uint64_t last_id = 0;
  bool started = false;
  CUresult process_error = CUDA_SUCCESS;  ///< What every call returns if CUDA is unusable.
  std::set<std::string, std::less<>> missing_functions;
  bool frees_return_early = false;
  std::vector<std::weak_ptr<Storage>> exported;
  std::string_view function;  ///< The call in progress.
  std::map<std::string_view, std::size_t> calls;
  std::vector<std::function<void()>> callbacks;
  std::vector<std::string>* expected_violations = nullptr;
  void (*fail_test)(const std::string&) = nullptr;

  std::array<Gpu, device_count> gpus;
  std::list<OtherContext> other_contexts;
  Schedule schedule;
  Handles<CUstream, Stream> streams{"stream", Reuse::at_once};
  /// By device, and the ID of a thread or an `OtherContext`; 0 has the legacy stream.
  std::map<std::pair<int, std::uint64_t>, Stream> default_streams;
  Handles<CUevent, Event> events{"event"};

  std::vector<Stream*> capturing;
  Handles<CUgraph, Graph> graphs{"graph"};
  Handles<CUgraphExec, Graph> executables{"executable graph"};
  Handles<CUuserObject, UserObject> user_objects{"user object"};
  std::size_t live_user_objects = 0;

  AddressSpace addresses;
  std::map<CUdeviceptr, Mapping> mappings;
  std::map<CUdeviceptr, std::size_t> reservations;
  Handles<CUmemGenericAllocationHandle, std::shared_ptr<Storage>> chunks{"memory handle"};
  Handles<CUmemoryPool, std::shared_ptr<MemoryPool>> memory_pools{"memory pool"};
  Handles<cudaArray_t, Array> arrays{"array"};
};

Machine& machine();

}  // namespace quarry::sim
