#include "buffers/sharing/socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include <quarry/error.hpp>

#include "platform/epoch.hpp"
#include "process/registry.hpp"
#include "support/rollback.hpp"

namespace quarry::detail {
namespace {

/// A name in Linux's abstract namespace, which starts with a null character.
sockaddr_un address_of_name(const std::string& name) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  name.copy(&address.sun_path[1], sizeof address.sun_path - 2);
  return address;
}

[[noreturn]] void fail(const char* action) {
  throw Error(std::string(action) + " failed: " + std::generic_category().message(errno));
}

int new_socket() {
  const int number = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (number < 0) fail("opening a socket to share memory");
  return number;
}

/// One message, with room for one descriptor.
struct Packet {
  explicit Packet(std::span<const std::byte> bytes)
      : data{const_cast<std::byte*>(bytes.data()), bytes.size()} {  // NOLINT(*-const-cast)
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

}  // namespace

Descriptor::Descriptor(int number) : number_(number), forks_(fork_count) {
  if (number < 0) return;
  Rollback rollback([&] { ::close(number); });
  LockedRegistry()->closed_in_child.insert(number);
  rollback.commit();
}

Descriptor::~Descriptor() {
  if (number_ < 0 || forks_ != fork_count) return;
  const LockedRegistry registry;
  registry->closed_in_child.erase(number_);
  ::close(number_);
}

Descriptor::Descriptor(Descriptor&& other) noexcept
    : number_(std::exchange(other.number_, -1)), forks_(other.forks_) {}

Descriptor& Descriptor::operator=(Descriptor&& other) noexcept {
  std::swap(number_, other.number_);
  std::swap(forks_, other.forks_);
  return *this;
}

Socket Socket::listen(const std::string& name) {
  Socket result(new_socket());
  const sockaddr_un address = address_of_name(name);
  const int number = result.descriptor_.get();
  if (bind(number, reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0 ||
      ::listen(number, SOMAXCONN) != 0) {
    fail("listening for other processes");
  }
  return result;
}

Socket Socket::connect(const std::string& name) {
  Socket result(new_socket());
  const sockaddr_un address = address_of_name(name);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  if (TEMP_FAILURE_RETRY(::connect(result.descriptor_.get(), generic, sizeof address)) == 0) {
    return result;
  }
  if (errno != ECONNREFUSED) fail("connecting to the process that shares the memory");
  return Socket(-1);
}

std::pair<Socket, Descriptor> Socket::pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    fail("opening a socket to share memory");
  }
  return {Socket(ends[0]), Descriptor(ends[1])};
}

Socket Socket::accept() const {
  return Socket(accept4(descriptor_.get(), nullptr, nullptr, SOCK_CLOEXEC));
}

Socket::Peer Socket::peer() const noexcept {
  ucred peer{};
  socklen_t size = sizeof peer;
  const bool is_known = getsockopt(descriptor_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return {peer.pid, is_known && peer.uid == geteuid()};
}

bool Socket::send_bytes(std::span<const std::byte> bytes, const Descriptor& attached) const {
  Packet packet(bytes);
  if (attached) {
    cmsghdr* control = CMSG_FIRSTHDR(&packet.header);
    control->cmsg_len = CMSG_LEN(sizeof(int));
    control->cmsg_level = SOL_SOCKET;
    control->cmsg_type = SCM_RIGHTS;
    const int number = attached.get();
    std::memcpy(CMSG_DATA(control), &number, sizeof number);
  } else {
    packet.header.msg_controllen = 0;
  }
  return TEMP_FAILURE_RETRY(sendmsg(descriptor_.get(), &packet.header, MSG_NOSIGNAL)) ==
         std::ssize(bytes);
}

bool Socket::receive_bytes(std::span<std::byte> bytes, Descriptor* attached) const {
  Packet packet(bytes);
  if (attached == nullptr) packet.header.msg_controllen = 0;
  const auto size =
      TEMP_FAILURE_RETRY(recvmsg(descriptor_.get(), &packet.header, MSG_CMSG_CLOEXEC));
  if (size != std::ssize(bytes)) return false;
  if (const cmsghdr* control = CMSG_FIRSTHDR(&packet.header);
      attached != nullptr && control != nullptr && control->cmsg_type == SCM_RIGHTS) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(control), sizeof number);
    *attached = Descriptor(number);
  }
  return true;
}

}  // namespace quarry::detail
