#include <cstring>
#include <memory>
#include <vector>

#include <quarry/detail/transfer.hpp>
#include <quarry/error.hpp>

#include "backend/capture.hpp"
#include "backend/timeline.hpp"

namespace quarry::detail {
namespace {

CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

/// Whether CUDA knows nothing of the memory, and so has read it by the time a copy's call returns.
bool is_pageable(const void* pointer) {
  CUpointer_attribute attribute = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  unsigned type = 0;
  void* result = &type;
  check(driver.cuPointerGetAttributes(1, &attribute, &result, address(pointer)),
        "looking up a pointer");
  return type == 0;
}

}  // namespace

void transfer(const Region& target, const Region& source, const Stream& stream, Until until) {
  const std::size_t bytes = source.bytes();
  if (bytes == 0) return;
  if (stream.device().is_host()) {
    std::memcpy(target.data, source.data, bytes);
    return;
  }
  const ContextGuard guard(live_epoch(stream));
  const bool capturing = stream.capturing();
  const std::byte* from = source.data;
  if (capturing) {
    if (until == Until::finished) {
      throw Unsupported("cannot wait for a copy while its stream is being captured into a graph");
    }
    auto snapshot = std::make_shared<std::vector<std::byte>>(from, from + bytes);
    from = snapshot->data();
    retain_in_capture(stream, std::move(snapshot));
  }
  check(driver.cuMemcpyAsync(address(target.data), address(from), bytes, stream), "copying");
  if (until == Until::finished || !is_pageable(from)) stream.synchronize();
}

}  // namespace quarry::detail
