#pragma once

#include <sys/types.h>

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <utility>

namespace quarry::detail {

/// Owns a file descriptor. A forked child does not keep it, so the other end sees this process die.
class Descriptor {
 public:
  /// Takes over `number`, which may be -1.
  explicit Descriptor(int number = -1);
  ~Descriptor();
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;

  [[nodiscard]] int get() const noexcept { return number_; }
  explicit operator bool() const noexcept { return number_ >= 0; }

 private:
  int number_;
  unsigned forks_;
};

/// A Unix socket for whole messages. Its name is in no file system, so a crash leaves nothing.
class Socket {
 public:
  [[nodiscard]] static Socket listen(const std::string& name);

  /// Not open if nothing listens under that name.
  [[nodiscard]] static Socket connect(const std::string& name);

  /// Two ends of a new connection. The second is to be sent to another process.
  [[nodiscard]] static std::pair<Socket, Descriptor> pair();

  explicit Socket(Descriptor descriptor = Descriptor()) noexcept
      : descriptor_(std::move(descriptor)) {}

  /// Waits for a connection. Not open if that fails.
  [[nodiscard]] Socket accept() const;

  [[nodiscard]] bool is_open() const noexcept { return static_cast<bool>(descriptor_); }

  struct Peer {
    pid_t process;
    bool is_same_user;
  };
  [[nodiscard]] Peer peer() const noexcept;

  // These return false if the other end is gone, or sent something of another size.
  template <class Message>
  [[nodiscard]] bool send(const Message& message, const Descriptor& attached = Descriptor()) const {
    return send_bytes(std::as_bytes(std::span(&message, 1)), attached);
  }
  template <class Message>
  [[nodiscard]] bool receive(Message& message, Descriptor* attached = nullptr) const {
    return receive_bytes(std::as_writable_bytes(std::span(&message, 1)), attached);
  }

 private:
  explicit Socket(int number) : descriptor_(number) {}

  [[nodiscard]] bool send_bytes(std::span<const std::byte> bytes, const Descriptor& attached) const;
  [[nodiscard]] bool receive_bytes(std::span<std::byte> bytes, Descriptor* attached) const;

  Descriptor descriptor_;
};

}  // namespace quarry::detail
