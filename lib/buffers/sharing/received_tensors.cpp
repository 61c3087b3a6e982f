// The tensors that other processes have sent to this one.
//
// Importing a chunk is slow, and a block is safe to close only after a wait for the whole device.
// So dropping a tensor does neither. Its block stays open and its chunks stay mapped, until their
// owner asks for them or dies. A thread then does both.

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "buffers/sharing/connection.hpp"
#include "platform/capture.hpp"
#include "platform/fence.hpp"
#include "platform/host_functions.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

// An owner often ends together with its receivers, whose threads must then keep out of a CUDA that
// is shutting down.
std::atomic<bool> has_exit_handler{false};
std::atomic<bool> is_exiting{false};
std::atomic<int> threads_giving_back{0};

void stop_giving_back() noexcept {
  if (forked) return;
  is_exiting = true;
  for (int count = threads_giving_back; count != 0; count = threads_giving_back) {
    threads_giving_back.wait(count);
  }
}

}  // namespace

/// A process that has sent tensors, with all that this one keeps of its memory. Thread-safe.
class Sender : public std::enable_shared_from_this<Sender> {
 public:
  explicit Sender(const Token& owner) : owner_(owner), connection_(owner) {
    Descriptor doorbell;
    connection_.ask({Question::Kind::get_doorbell}, &doorbell);
    doorbell_ = Socket(std::move(doorbell));
  }

  static std::shared_ptr<Sender> of(const Token& owner) {
    SharingState& state = SharingState::get();
    if (const std::scoped_lock lock(state.mutex); state.senders.contains(owner)) {
      return state.senders.at(owner);
    }
    auto sender = std::make_shared<Sender>(owner);
    // It runs before CUDA's own exit handler, which was installed earlier.
    if (!has_exit_handler.exchange(true)) std::atexit(stop_giving_back);
    const std::scoped_lock lock(state.mutex);
    const auto [listed, is_new] = state.senders.try_emplace(owner, sender);
    if (!is_new) return listed->second;
    Rollback rollback([&] { state.senders.erase(owner); });
    std::thread([sender] { sender->answer_doorbell(); }).detach();
    rollback.commit();
    return sender;
  }

  std::shared_ptr<void> receive(Device device, const Epoch& epoch, const HandleFields& fields) {
    std::unique_lock lock(mutex_);
    const Key key(device.ordinal(), fields.block);
    if (!blocks_.contains(key)) {
      const ContextGuard guard(epoch);
      const RelaxedCapture relaxed(epoch);
      if (!chunks_.contains(key.first)) {
        chunks_[key.first] = ImportedChunks::make(device, Permission::read_write, window_unit);
      }
      ImportedChunks& chunks = *chunks_.at(key.first);
      const OpenBlock block = connection_.open(fields, chunks);
      Rollback rollback([&] { connection_.close(block, chunks); });
      blocks_.emplace(key, Received{block});
      rollback.commit();
    }
    Received& received = blocks_.at(key);
    ++received.tensors;
    lock.unlock();
    return {received.block.pointer, [sender = shared_from_this(), &received, epoch](void*) {
              sender->drop(received, epoch);
            }};
  }

 private:
  using Key = std::pair<int, Token>;  // A GPU's ordinal, and a block.

  struct Received {
    OpenBlock block;
    std::size_t tensors = 0;
    PendingWork last_use{};  ///< All that the device had when the last of them was dropped.
  };

  /// Few blocks cross the edge of a window this large, and so need their chunks mapped twice.
  static constexpr std::size_t window_unit = gib;

  void drop(Received& received, const Epoch& epoch) noexcept {
    if (forked) return;
    std::unique_lock lock(mutex_);
    if (--received.tensors != 0) return;
    received.last_use = PendingWork(epoch);
    if (!is_gone_) return;
    lock.unlock();
    outside_host_function(epoch, [sender = shared_from_this()] { sender->give_back_all(); });
  }

  void answer_doorbell() noexcept {
    for (char ring = 0; doorbell_.receive(ring);) {
      attempt("give back another process's memory", [&] {
        // An exiting process gives nothing back, so the owner is to wait for its death.
        const AtScopeEnd end([&] {
          if (!is_exiting) connection_.tell({Question::Kind::end_recall});
        });
        const Answer recall = connection_.ask({Question::Kind::get_recall});
        const std::span released = std::span(recall.names).first(recall.listed);
        give_back(recall.wants_blocks != 0, [&](std::uint64_t id) {
          return std::ranges::count(released, id, &ChunkName::id) != 0;
        });
      });
    }
    if (const std::scoped_lock lock(mutex_); !is_exiting) is_gone_ = true;
    give_back_all();
    if (is_exiting) return;  // The state keeps this object, and so its chunks.
    SharingState& state = SharingState::get();
    const std::scoped_lock lock(state.mutex);
    state.senders.erase(owner_);
  }

  void give_back_all() noexcept {
    attempt("give back another process's memory",
            [&] { give_back(true, [](std::uint64_t /*id*/) { return true; }); });
  }

  void give_back(bool closes_blocks, const std::function<bool(std::uint64_t id)>& is_released) {
    ++threads_giving_back;
    const AtScopeEnd end([] {
      if (--threads_giving_back == 0) threads_giving_back.notify_all();
    });
    if (is_exiting) return;
    if (closes_blocks) close_dropped_blocks();
    const std::scoped_lock lock(mutex_);
    for (const auto& [ordinal, chunks] : chunks_) chunks->forget(is_released);
  }

  void close_dropped_blocks() {
    std::vector<PendingWork> works;
    std::unique_lock lock(mutex_);
    for (const auto& [key, received] : blocks_) {
      if (received.tensors == 0) works.push_back(received.last_use);
    }
    lock.unlock();
    // The first wait for a device finishes the others.
    for (const PendingWork& work : works) {
      if (!work.is_lost()) work.wait();
    }
    lock.lock();
    std::erase_if(blocks_, [&](const auto& item) {
      const auto& [block, tensors, last_use] = item.second;
      if (tensors != 0 || !(last_use.is_finished() || last_use.is_lost())) return false;
      connection_.close(block, *chunks_.at(item.first.first));
      return true;
    });
  }

  const Token owner_;
  Connection connection_;
  Socket doorbell_;
  std::mutex mutex_;  // Held while the owner is asked, so a fork must not wait for it.
  bool is_gone_ = false;
  std::map<int, std::shared_ptr<ImportedChunks>> chunks_;  // By the GPU's ordinal.
  std::map<Key, Received> blocks_;
};

std::shared_ptr<void> receive_tensor(Device device, std::span<const std::byte> handle) {
  const HandleFields fields = read_handle(handle);
  const Epoch epoch = Epoch::current(device);
  return Sender::of(fields.owner)->receive(device, epoch, fields);
}

}  // namespace quarry::detail
