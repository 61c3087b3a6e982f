#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <stdexcept>
#include <vector>

#include <quarry/allocator.hpp>
#include <quarry/stream.hpp>

#include "command/trace/trace.hpp"

namespace quarry::tools {

/// An allocator and its numbered streams: what a trace is played against.
class Target {
 public:
  Target() = default;
  virtual ~Target() = default;

  Target(const Target&) = delete;
  Target& operator=(const Target&) = delete;

  /// Throws an `std::bad_alloc` when there is no memory.
  virtual void* allocate(std::size_t bytes, std::size_t stream) = 0;

  virtual void deallocate(void* pointer, std::size_t bytes, std::size_t stream) = 0;

  /// Plays events until `next` reaches `end`. If one throws, `next` is left at it.
  virtual void play(const TraceEvent*& next, const TraceEvent* end, void** slots) = 0;

  /// The most memory the allocator has held, if it can tell.
  [[nodiscard]] virtual std::optional<std::size_t> peak_reserved_bytes() const { return {}; }

  /// Gives idle memory back to the device. Only some targets can.
  virtual void trim() { throw std::logic_error("this allocator cannot be trimmed"); }

  /// Gives a number to another stream, while other threads may be using the other numbers. Only
  /// some targets can.
  virtual void replace_stream(std::size_t /*number*/, const Stream& /*stream*/) {
    throw std::logic_error("this allocator's streams cannot be replaced");
  }
};

/// Gives a final class the loop that is timed. Its allocator is called directly from that loop, so
/// an event costs what it would in the user's own code.
template <class Final>
class InlinedTarget : public Target {
 public:
  void play(const TraceEvent*& next, const TraceEvent* end, void** slots) final {
    auto& self = static_cast<Final&>(*this);
    for (const TraceEvent* event = next; event != end; next = ++event) {
      if (event->action == Action::allocate) {
        slots[event->slot] = self.allocate(event->bytes, event->stream);
      } else {
        self.deallocate(slots[event->slot], event->bytes, event->stream);
      }
    }
  }

 private:
  friend Final;
  InlinedTarget() = default;
};

/// How streams are passed to a Quarry allocator.
enum class Handles : std::uint8_t {
  shared,  ///< As `quarry::Stream`.
  bare,    ///< As `cudaStream_t`.
};

/// One of Quarry's allocators.
class QuarryTarget final : public InlinedTarget<QuarryTarget> {
 public:
  QuarryTarget(std::shared_ptr<Allocator> allocator, std::vector<Stream> streams,
               Handles handles = Handles::shared)
      : streams_(std::move(streams)), allocator_(std::move(allocator)), kind_(handles) {
    for (const Stream& stream : streams_) handles_.push_back(handle_of(stream));
  }

  void* allocate(std::size_t bytes, std::size_t stream) override {
    return allocator_->allocate(bytes, handles_[stream]);
  }

  void deallocate(void* pointer, std::size_t bytes, std::size_t stream) override {
    allocator_->deallocate(pointer, bytes, handles_[stream]);
  }

  [[nodiscard]] std::optional<std::size_t> peak_reserved_bytes() const override {
    return allocator_->stats().peak_reserved_bytes;
  }

  void trim() override { allocator_->trim(); }

  void replace_stream(std::size_t number, const Stream& stream) override {
    streams_[number] = stream;
    handles_[number] = handle_of(stream);
  }

 private:
  [[nodiscard]] StreamRef handle_of(const Stream& stream) const {
    return kind_ == Handles::bare ? StreamRef(stream.get()) : StreamRef(stream);
  }

  std::vector<Stream> streams_;
  std::vector<StreamRef> handles_;
  std::shared_ptr<Allocator> allocator_;
  Handles kind_;
};

/// `count` new streams.
[[nodiscard]] inline std::vector<Stream> created_streams(Device device, std::size_t count) {
  std::vector<Stream> streams;
  while (streams.size() < count) streams.push_back(Stream::create(device));
  return streams;
}

/// The streams of a trace as it was recorded: the legacy default stream, and then new ones.
[[nodiscard]] inline std::vector<Stream> recorded_streams(Device device, const Trace& trace) {
  std::vector<Stream> streams = created_streams(device, trace.streams - 1);
  streams.insert(streams.begin(), Stream::legacy(device));
  return streams;
}

inline void synchronize(const std::vector<Stream>& streams) {
  for (const Stream& stream : streams) stream.synchronize();
}

}  // namespace quarry::tools
