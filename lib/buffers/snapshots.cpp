#include "buffers/snapshots.hpp"

#include <list>
#include <memory>

#include <quarry/detail/transfer.hpp>

#include "buffers/copy_engine.hpp"
#include "buffers/host_rows.hpp"
#include "platform/capture.hpp"
#include "platform/fence.hpp"
#include "process/registry.hpp"
#include "support/arithmetic.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

/// Up to this size a snapshot costs less than waiting for an idle stream.
constexpr std::size_t cheap_snapshot = 64 * kib;
constexpr std::size_t largest_snapshot = 4 * mib;
constexpr std::size_t most_snapshot_bytes = 64 * mib;

struct Snapshot {
  Snapshot(const Epoch& epoch, std::size_t size) : epoch(epoch), read(epoch), bytes(size) {}

  Epoch epoch;
  Fence read;
  HostArray<std::byte> bytes;
};

bool is_busy(const Epoch& epoch, CUstream stream) {
  const RelaxedCapture relaxed(epoch);
  return driver.cuStreamQuery(stream) == CUDA_ERROR_NOT_READY;
}

}  // namespace

/// One device's snapshots that may not have been read yet.
struct Snapshots {
  /// Frees ones that have been read, and says whether there is room for `size` bytes.
  bool make_room(std::size_t size) {
    const std::scoped_lock lock(mutex);
    const auto has_room = [&] { return bytes + size <= most_snapshot_bytes; };
    // They are mostly read in order. But when room is short, one stream that lags must not keep the
    // other streams' snapshots, and so make their uploads wait.
    const bool looks_at_all = !has_room();
    for (auto next = pending.begin(); next != pending.end();) {
      if (!next->epoch.alive() || next->read.passed()) {
        bytes -= next->bytes.region().width;
        next = pending.erase(next);
      } else if (looks_at_all) {
        ++next;
      } else {
        break;
      }
    }
    return has_room();
  }

  Mutex mutex;
  std::list<Snapshot> pending;
  std::size_t bytes = 0;
};

void upload_pageable(const Region& target, const Region& source, Device device, const Epoch& epoch,
                     CUstream stream) {
  const std::size_t size = source.bytes();
  Snapshots& snapshots = get_or_make(LockedRegistry()->on(device).snapshots);
  const bool is_worth_it =
      size <= cheap_snapshot || (size <= largest_snapshot && is_busy(epoch, stream));
  if (!is_worth_it || !snapshots.make_room(size)) {
    enqueue_copy(target, source, stream);
    return wait_for_stream(epoch, stream);
  }

  std::list<Snapshot> added;
  Snapshot& snapshot = added.emplace_back(epoch, size);
  HostRows(source).exchange(0, size, snapshot.bytes.begin(), Direction::from_host);
  Rollback wait([&] {
    const RelaxedCapture relaxed(epoch);
    driver.cuStreamSynchronize(stream);
  });
  enqueue_copy(target, source.packed_at(snapshot.bytes.begin()), stream);
  snapshot.read.record(stream);
  wait.commit();
  const std::scoped_lock lock(snapshots.mutex);
  snapshots.bytes += size;
  snapshots.pending.splice(snapshots.pending.end(), added);
}

void drop_snapshots(Device device) {
  Snapshots& snapshots = get_or_make(LockedRegistry()->on(device).snapshots);
  std::list<Snapshot> dropped;
  {
    const std::scoped_lock lock(snapshots.mutex);
    dropped.swap(snapshots.pending);
    snapshots.bytes = 0;
  }
  for (const Snapshot& snapshot : dropped) {
    if (snapshot.epoch.alive()) snapshot.read.wait();
  }
}

}  // namespace quarry::detail
