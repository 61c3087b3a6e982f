#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

#include <quarry/device.hpp>

namespace quarry::detail {

/// A device's virtual memory: address ranges, and chunks of physical memory to put behind them.
/// Calls that give something back cannot fail, and none of them waits for running work.
class Pages {
 public:
  using Address = std::uintptr_t;
  using Chunk = std::uint64_t;

  static std::unique_ptr<Pages> of(Device device);

  virtual ~Pages() = default;

  /// Every size below is a multiple of this.
  [[nodiscard]] virtual std::size_t granularity() const = 0;

  /// Returns nothing if the address space is used up.
  [[nodiscard]] virtual std::optional<Address> reserve_addresses(std::size_t bytes) = 0;
  virtual void free_addresses(Address start, std::size_t bytes) noexcept = 0;

  /// Returns nothing if the device is full.
  [[nodiscard]] virtual std::optional<Chunk> create(std::size_t bytes) = 0;
  virtual void release(Chunk chunk) noexcept = 0;

  /// A chunk may be mapped at several addresses. False if there is no memory for page tables.
  [[nodiscard]] virtual bool map(Address start, std::size_t bytes, Chunk chunk) = 0;
  virtual void unmap(Address start, std::size_t bytes) noexcept = 0;

  /// Says that a mapped range's contents are not needed, since its chunks now serve elsewhere.
  virtual void vacate(Address /*start*/, std::size_t /*bytes*/) noexcept {}

  /// Lets `user` read and write a range of mapped chunks. False as for `map`.
  [[nodiscard]] virtual bool open_to(Device user, Address start, std::size_t bytes) = 0;
};

}  // namespace quarry::detail
