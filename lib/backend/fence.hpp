#pragma once

#include <memory>

#include "backend/epoch.hpp"

namespace quarry::detail {

/// Owns a CUDA event. It counts as passed until it is recorded, and always on the host.
class Fence {
 public:
  explicit Fence(const Epoch& epoch, unsigned flags = CU_EVENT_DISABLE_TIMING);
  ~Fence();

  Fence(const Fence&) = delete;
  Fence& operator=(const Fence&) = delete;

  /// A new fence behind the work queued on `stream` so far.
  static std::shared_ptr<Fence> behind(const Epoch& epoch, CUstream stream);

  /// A fence with nothing to wait for. Getting it cannot fail.
  static std::shared_ptr<const Fence> none() noexcept;

  /// Moves the fence to behind the work queued on `stream` so far.
  void record(CUstream stream);

  /// Whether that work has finished.
  [[nodiscard]] bool passed() const;

  /// Blocks until that work has finished.
  void wait() const;

  /// Holds later work on `stream`, a stream of `epoch`, back until that work has finished.
  void hold_back(const Epoch& epoch, CUstream stream) const;

  [[nodiscard]] CUevent event() const noexcept { return event_; }

 private:
  Epoch epoch_;
  CUevent event_ = nullptr;
};

/// Blocks until the work queued on `stream` has finished.
void drain_stream(const Epoch& epoch, CUstream stream);

/// Blocks until the work queued on all of a device's streams has finished, leaving captures intact.
void drain_device(const Epoch& epoch);

}  // namespace quarry::detail
