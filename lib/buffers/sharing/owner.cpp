// The side of the process that owns a shared block.

#include <poll.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <thread>
#include <utility>

#include "buffers/sharing/protocol.hpp"
#include "buffers/sharing/socket.hpp"
#include "process/registry.hpp"
#include "requests/allocator_access.hpp"
#include "requests/hold.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

/// Keeps a block from being reused. Its offer has one reference, and each opening another.
struct Lease {
  explicit Lease(Allocator& owner)
      : hold(make_hold_for_processes(owner)),
        allocator(owner.weak_from_this()),
        epoch(epoch_of(owner)) {}
  ~Lease() { hold->end(); }

  std::shared_ptr<Hold> hold;
  std::weak_ptr<Allocator> allocator;
  Epoch epoch;
  BlockChunks chunks;
};

using Leases = std::multimap<Token, std::shared_ptr<Lease>>;

}  // namespace

struct Offer : BlockOffer {
  Token token{};
  std::shared_ptr<Lease> lease;
  // Guarded by `SharingState::mutex`.
  std::uint64_t shares = 0;
  std::map<std::uint64_t, std::shared_ptr<const Fence>> writes;  ///< Before each of the shares.
};

namespace {

Token random_token() {
  Token token{};
  if (getentropy(token.data(), sizeof token) != 0) throw Error("the kernel gave no random bytes");
  return token;
}

Answer open_or_wait(const Question& question, Leases& opened) {
  SharingState& state = SharingState::get();
  std::unique_lock lock(state.mutex);
  const auto listed = state.offers.find(question.block);
  std::shared_ptr<Offer> offer = listed != state.offers.end() ? listed->second.lock() : nullptr;
  if (offer == nullptr) return {};
  const std::shared_ptr<Lease> lease = offer->lease;
  const std::map writes(offer->writes.begin(), offer->writes.upper_bound(question.number));
  lock.unlock();
  offer = nullptr;
  if (!lease->epoch.alive()) return {};
  if (question.kind == Question::Kind::wait) {
    for (const auto& [number, fence] : writes) fence->wait();
    return {.status = Answer::Status::ok};
  }
  for (const auto& [number, fence] : writes) {
    if (!fence->passed()) return {.status = Answer::Status::busy};
  }

  opened.emplace(question.block, lease);
  Answer answer{Answer::Status::ok, lease->chunks.chunks.size(), lease->chunks.offset};
  for (const Pages::SizedChunk& chunk : lease->chunks.chunks) answer.bytes += chunk.size;
  return answer;
}

Answer get_chunk(const Question& question, const Leases& opened, Descriptor& descriptor) {
  const auto found = opened.find(question.block);
  const std::shared_ptr<Allocator> keeps_the_chunks =
      found != opened.end() ? found->second->allocator.lock() : nullptr;
  if (keeps_the_chunks == nullptr || !found->second->epoch.alive()) return {};
  const Pages::SizedChunk& chunk = found->second->chunks.chunks.at(question.number);
  const ContextGuard guard(found->second->epoch);
  descriptor = Descriptor(export_chunk(chunk.handle));
  return {.status = Answer::Status::ok, .bytes = chunk.size};
}

/// Answers one process until it hangs up.
void serve(const Socket& socket) {
  // A killed process's socket can close while its kernels still run, so its leases last until the
  // process is gone. Before Linux 5.3 that cannot be waited for, and they last the whole time-out.
  constexpr long open_process = 434;  // SYS_pidfd_open
  constexpr int time_to_die_ms = 10'000;
  const Descriptor process(static_cast<int>(syscall(open_process, socket.peer().process, 0)));

  Leases opened;
  for (Question question; socket.receive(question);) {
    if (question.kind == Question::Kind::close) {
      if (opened.contains(question.block)) opened.erase(opened.find(question.block));
      continue;
    }
    Answer answer;
    Descriptor chunk;
    try {
      answer = question.kind == Question::Kind::get_chunk ? get_chunk(question, opened, chunk)
                                                          : open_or_wait(question, opened);
    } catch (const std::exception& error) {
      answer.status = Answer::Status::failed;
      std::strncpy(answer.failure.data(), error.what(), answer.failure.size() - 1);
    }
    if (!socket.send(answer, chunk)) break;
  }
  pollfd death{.fd = process.get(), .events = POLLIN, .revents = 0};
  if (!opened.empty()) TEMP_FAILURE_RETRY(poll(&death, 1, time_to_die_ms));
}

[[noreturn]] void accept_for_ever(const Socket& listener) {
  while (true) {
    attempt("serve another process", [&] {
      Socket socket = listener.accept();
      // Out of descriptors, say.
      if (!socket.is_open()) return std::this_thread::sleep_for(std::chrono::milliseconds(10));
      if (!socket.peer().is_same_user) return;
      std::thread([socket = std::move(socket)] {
        attempt("serve another process", [&] { serve(socket); });
      }).detach();
    });
  }
}

/// Lists an offer, unless it is listed, behind one more write, and names it in `fields`.
void publish(const std::shared_ptr<Offer>& offer, std::shared_ptr<const Fence> write,
             HandleFields& fields) {
  SharingState& state = SharingState::get();
  const auto creating = lock_for_creation();
  if (!state.owner) {
    const Token owner = random_token();
    std::thread(accept_for_ever, Socket::listen(socket_name(owner))).detach();
    state.owner = owner;
  }
  const std::scoped_lock lock(state.mutex);
  if (state.offers.size() > 2 * state.offers_after_sweep) {
    std::erase_if(state.offers, [](const auto& item) { return item.second.expired(); });
    state.offers_after_sweep = state.offers.size() + 1;
  }
  std::erase_if(offer->writes, [](const auto& item) { return item.second->passed(); });
  offer->writes[++offer->shares] = std::move(write);
  state.offers[offer->token] = offer;
  fields.owner = *state.owner;
  fields.block = offer->token;
  fields.share = offer->shares;
}

std::shared_ptr<Offer> offer_of(Allocator& allocator, StrategyBlock block) {
  auto offer = std::make_shared<Offer>();
  offer->token = random_token();
  offer->lease = std::make_shared<Lease>(allocator);
  offer->hold = offer->lease->hold;
  offer->lease->chunks = chunks_under(allocator, block);
  if (offer->lease->chunks.chunks.empty()) {
    throw Unsupported("the memory of " + allocator.spec() + " on " +
                      allocator.device().to_string() +
                      " cannot be shared; that needs pool, on a GPU whose driver exports memory");
  }
  std::shared_ptr<BlockOffer> kept;
  blocks_of(allocator).edit(block.pointer, [&](BlockRecord& record) {
    if (record.offer == nullptr) record.offer = offer;
    kept = record.offer;
  });
  return std::static_pointer_cast<Offer>(kept);
}

}  // namespace

SharingState& SharingState::get() { return get_or_make(LockedRegistry()->sharing); }

SharedHandle share_block(Allocator& allocator, void* pointer, std::size_t capacity,
                         std::size_t bytes, const Stream& stream) {
  epoch_of(allocator).require("allocator");
  const auto [epoch, is_capturing] = require_usable(stream);
  if (is_capturing) {
    throw Unsupported("a buffer cannot be shared while its stream is being captured into a graph");
  }
  HandleFields fields{.bytes = bytes};
  if (bytes != 0) {
    const std::shared_ptr<Offer> offer = offer_of(allocator, {pointer, capacity});
    publish(offer, Fence::behind(epoch, stream), fields);
  }
  fields.checksum = fields.expected_checksum();
  return std::bit_cast<SharedHandle>(fields);
}

}  // namespace quarry::detail
