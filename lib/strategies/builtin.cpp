#include "strategies/builtin.hpp"

#include <quarry/error.hpp>

namespace quarry::detail {

const char* best_spec_for(Device device) {
  const DeviceProperties properties = device.properties();
  if (properties.virtual_memory) return "pool";
  return properties.memory_pools ? "async" : "caching";
}

void require_feature(bool present, Device device, const Spec& spec, const char* feature) {
  if (present) return;
  throw Unsupported("the strategy " + spec.name() + " needs " + feature + ", which " +
                    device.to_string() + " lacks; use " + best_spec_for(device) + " or direct");
}

Option initial_option() { return {"initial", "SIZE to reserve up front"}; }

std::size_t initial_bytes(const Spec& spec) {
  const std::size_t initial = spec.size("initial").value_or(0);
  if (const auto limit = spec.size("limit"); limit && initial > *limit) {
    throw InvalidArgument("initial (" + format_size(initial) + ") is more than limit (" +
                          format_size(*limit) + ")");
  }
  return initial;
}

void fail_to_reserve(Device device, std::size_t initial) {
  throw OutOfMemory(initial, "out of memory on " + device.to_string() + ": initial asks for " +
                                 format_size(initial) + ", and the device has " +
                                 format_size(device.memory().free_bytes) + " free");
}

}  // namespace quarry::detail
