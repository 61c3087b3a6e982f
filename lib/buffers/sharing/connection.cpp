#include "buffers/sharing/connection.hpp"

#include <cstring>
#include <vector>

#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

[[noreturn]] void refuse_as_stale() {
  throw InvalidArgument(
      "the shared handle is stale: its memory has been freed or replaced, or its process has ended "
      "or is on another machine or in another network namespace");
}

}  // namespace

HandleFields read_handle(std::span<const std::byte> handle) {
  HandleFields fields;
  if (handle.size() != sizeof fields) {
    throw InvalidArgument("a shared handle has " + std::to_string(sizeof fields) + " bytes, not " +
                          std::to_string(handle.size()));
  }
  std::memcpy(&fields, handle.data(), sizeof fields);
  if (fields.format != HandleFields::this_format || fields.checksum != fields.expected_checksum()) {
    throw InvalidArgument(
        "the shared handle is damaged, or is not from quarry::share in this version of Quarry");
  }
  return fields;
}

Connection::Connection(const Token& owner) : socket_(Socket::connect(socket_name(owner))) {
  if (!socket_.is_open()) refuse_as_stale();
  if (!socket_.peer().is_same_user) {
    throw InvalidArgument("the shared handle belongs to a process of another user");
  }
}

OpenBlock Connection::open(const HandleFields& fields, ImportedChunks& chunks) {
  Answer block = ask({Question::Kind::open, fields.block, fields.share});
  for (; block.status == Answer::Status::busy;
       block = ask({Question::Kind::open, fields.block, fields.share})) {
    // On a connection of its own, so that other blocks can be opened and closed meanwhile.
    Connection(fields.owner).ask({Question::Kind::wait, fields.block, fields.share});
  }
  Rollback rollback([&] { tell({Question::Kind::close, fields.block}); });

  std::vector<ChunkName> names(block.names.begin(), block.names.begin() + block.listed);
  while (names.size() < block.chunks) {
    const Answer more = ask({Question::Kind::list_chunks, fields.block, names.size()});
    names.insert(names.end(), more.names.begin(), more.names.begin() + more.listed);
  }
  const ImportedChunks::Use use = chunks.use(block.address, names, [&](std::size_t index) {
    Descriptor descriptor;
    ask({Question::Kind::get_chunk, fields.block, index}, &descriptor);
    return descriptor;
  });
  rollback.commit();
  return {fields.block, reinterpret_cast<void*>(use.start + block.offset + fields.offset), use};
}

void Connection::close(const OpenBlock& block, ImportedChunks& chunks) noexcept {
  chunks.end_use(block.use);
  tell({Question::Kind::close, block.token});
}

Answer Connection::ask(const Question& question, Descriptor* attached) {
  const std::scoped_lock lock(mutex_);
  Answer answer;
  if (!socket_.send(question) || !socket_.receive(answer, attached)) refuse_as_stale();
  if (answer.status == Answer::Status::stale) refuse_as_stale();
  if (answer.status == Answer::Status::failed) {
    answer.failure.back() = '\0';
    throw Error(std::string("in the process that shares the memory, ") + answer.failure.data());
  }
  if (attached != nullptr && !*attached) {
    throw Error("this process has no file descriptor left to open shared memory");
  }
  return answer;
}

}  // namespace quarry::detail
