#include <quarry/detail/memory_kind.hpp>

#include "buffers/copy_engine.hpp"

namespace quarry::detail {

MemoryKind memory_kind(Device device, const void* pointer) {
  if (device.is_host()) return MemoryKind::host;
  if (pointer == nullptr) return MemoryKind::device;
  const DeviceGuard guard(device);
  const Memory::Kind kind = Memory::at(pointer).kind;
  if (kind == Memory::Kind::pinned) return MemoryKind::pinned;
  return kind == Memory::Kind::managed ? MemoryKind::managed : MemoryKind::device;
}

}  // namespace quarry::detail
