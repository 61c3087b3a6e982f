#include "buffers/snapshots.hpp"

#include <memory>
#include <utility>

#include <quarry/detail/transfer.hpp>

#include "buffers/copy_engine.hpp"
#include "buffers/host_rows.hpp"
#include "platform/capture.hpp"
#include "platform/waiting.hpp"
#include "process/registry.hpp"
#include "support/arithmetic.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

/// Up to this size a snapshot costs less than waiting for an idle stream.
constexpr std::size_t cheap_snapshot = 64 * kib;
constexpr std::size_t largest_snapshot = 4 * mib;
constexpr std::size_t most_snapshot_bytes = 64 * mib;

using Snapshot = std::unique_ptr<HostArray<std::byte>>;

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
    unread.take_finished(Waiting<Snapshot>::all,
                         [&](const Snapshot& read) { bytes -= read->region().width; });
    return bytes + size <= most_snapshot_bytes;
  }

  Mutex mutex;
  Waiting<Snapshot> unread;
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

  Snapshot snapshot = std::make_unique<HostArray<std::byte>>(size);
  const auto read = std::make_shared<Fence>(epoch);
  HostRows(source).exchange(0, size, snapshot->begin(), Direction::from_host);
  Rollback wait([&] {
    const RelaxedCapture relaxed(epoch);
    driver.cuStreamSynchronize(stream);
  });
  enqueue_copy(target, source.packed_at(snapshot->begin()), stream);
  read->record(stream);
  const std::scoped_lock lock(snapshots.mutex);
  snapshots.unread.add(std::move(snapshot), PendingWork(epoch, read));
  snapshots.bytes += size;
  wait.commit();
}

void drop_snapshots(Device device) {
  Snapshots& snapshots = get_or_make(LockedRegistry()->on(device).snapshots);
  std::unique_lock lock(snapshots.mutex);
  Waiting<Snapshot> dropped = std::exchange(snapshots.unread, {});
  snapshots.bytes = 0;
  lock.unlock();
  dropped.take_all([](const PendingWork& work) { work.wait(); }, [](const Snapshot& /*read*/) {});
}

}  // namespace quarry::detail
