// The side of the process that opens a shared block.

#include <cstring>
#include <mutex>
#include <utility>
#include <vector>

#include "buffers/sharing/protocol.hpp"
#include "buffers/sharing/socket.hpp"
#include "platform/capture.hpp"
#include "platform/fence.hpp"
#include "platform/host_functions.hpp"
#include "platform/pages.hpp"
#include "support/log.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

[[noreturn]] void refuse_as_stale() {
  throw InvalidArgument(
      "the shared handle is stale: its buffer has been freed, or its process has ended or is on "
      "another machine or in another network namespace");
}

}  // namespace

/// To one owner, for all the blocks that are open from it.
struct Connection {
  Answer ask(const Question& question, Descriptor* attached = nullptr) {
    const std::scoped_lock lock(mutex);
    Answer answer;
    if (!socket.send(question) || !socket.receive(answer, attached)) refuse_as_stale();
    if (answer.status == Answer::Status::stale) refuse_as_stale();
    if (answer.status != Answer::Status::failed) return answer;
    answer.failure.back() = '\0';
    throw Error(std::string("in the process that shares the memory, ") + answer.failure.data());
  }

  Socket socket;
  std::mutex mutex;
};

namespace {

HandleFields read_handle(std::span<const std::byte> handle) {
  HandleFields fields;
  if (handle.size() != sizeof fields) {
    throw InvalidArgument("a shared handle has " + std::to_string(sizeof fields) + " bytes, not " +
                          std::to_string(handle.size()));
  }
  std::memcpy(&fields, handle.data(), sizeof fields);
  if (fields.format != HandleFields::this_format || fields.checksum != fields.expected_checksum()) {
    throw InvalidArgument("the shared handle is damaged, or is not from quarry::share");
  }
  return fields;
}

std::shared_ptr<Connection> new_connection(const Token& owner) {
  std::shared_ptr<Connection> connection(new Connection{Socket::connect(socket_name(owner)), {}});
  if (!connection->socket.is_open()) refuse_as_stale();
  if (!connection->socket.peer().is_same_user) {
    throw InvalidArgument("the shared handle belongs to a process of another user");
  }
  return connection;
}

std::shared_ptr<Connection> connect_to(const Token& owner) {
  SharingState& state = SharingState::get();
  {
    const std::scoped_lock lock(state.mutex);
    std::erase_if(state.connections, [](const auto& item) { return item.second.expired(); });
    if (auto known = state.connections[owner].lock()) return known;
  }
  std::shared_ptr<Connection> connection = new_connection(owner);
  const std::scoped_lock lock(state.mutex);
  state.connections[owner] = connection;
  return connection;
}

class SharedMapping : public OpenedBlock {
 public:
  SharedMapping(Device device, const HandleFields& fields)
      : device_(device),
        epoch_(Epoch::current(device)),
        pages_(Pages::of(device)),
        connection_(connect_to(fields.owner)),
        block_(fields.block) {}

  ~SharedMapping() {
    if (forked) return;
    // Unmapping does not wait for kernels, and the owner may reuse the memory afterwards.
    if (pointer != nullptr && epoch_.alive()) {
      attempt("wait for a shared block's users", [&] { wait_for_device(epoch_); });
    }
    if (mapped_ != 0) pages_->unmap(start_, mapped_);
    if (start_ != 0) pages_->free_addresses(start_, size_);
    if (is_open_) std::ignore = connection_->socket.send(Question{Question::Kind::close, block_});
  }

  SharedMapping(const SharedMapping&) = delete;
  SharedMapping& operator=(const SharedMapping&) = delete;

  void map(const HandleFields& fields) {
    const ContextGuard guard(epoch_);
    const RelaxedCapture relaxed(epoch_);
    const Question open{Question::Kind::open, block_, fields.share};
    Answer whole = connection_->ask(open);
    for (; whole.status == Answer::Status::busy; whole = connection_->ask(open)) {
      // On a connection of its own, so that other blocks can be opened and closed meanwhile.
      new_connection(fields.owner)->ask({Question::Kind::wait, block_, fields.share});
    }
    is_open_ = true;
    if (fields.bytes > whole.bytes - whole.offset) refuse_as_stale();
    size_ = whole.bytes;
    start_ = pages_->reserve_addresses(size_).value_or(0);
    require_memory(start_ != 0);
    for (std::uint64_t index = 0; index < whole.chunks; ++index) {
      Descriptor descriptor;
      const Answer answer =
          connection_->ask({Question::Kind::get_chunk, block_, index}, &descriptor);
      if (!descriptor)
        throw Error("this process has no file descriptor left to open shared memory");
      const Pages::Chunk chunk = import_chunk(descriptor.get());
      const AtScopeEnd release([&] { pages_->release(chunk); });  // The mapping keeps it.
      require_memory(pages_->map(start_ + mapped_, answer.bytes, chunk));
      mapped_ += answer.bytes;
    }
    require_memory(pages_->open_to(device_, start_, mapped_));
    pointer = reinterpret_cast<void*>(start_ + whole.offset);
    bytes = fields.bytes;
  }

  [[nodiscard]] const Epoch& epoch() const noexcept { return epoch_; }

 private:
  void require_memory(bool had_enough) const {
    if (had_enough) return;
    throw OutOfMemory(size_, device_.to_string() + " has no memory left to map a shared block");
  }

  const Device device_;
  const Epoch epoch_;
  const std::unique_ptr<Pages> pages_;
  const std::shared_ptr<Connection> connection_;
  const Token block_;
  bool is_open_ = false;
  Pages::Address start_ = 0;
  std::size_t size_ = 0;
  std::size_t mapped_ = 0;
};

void close_mapping(const SharedMapping* mapping) noexcept {
  outside_host_function(mapping->epoch(), [mapping] { delete mapping; });
}

}  // namespace

std::shared_ptr<const OpenedBlock> open_block(Device device, std::span<const std::byte> handle) {
  const HandleFields fields = read_handle(handle);
  if (fields.bytes == 0) return std::make_shared<const OpenedBlock>();
  if (device.is_host())
    throw Unsupported("shared memory is a GPU's, so the host device cannot open it");
  const std::shared_ptr<SharedMapping> mapping(new SharedMapping(device, fields), close_mapping);
  mapping->map(fields);
  return mapping;
}

}  // namespace quarry::detail
