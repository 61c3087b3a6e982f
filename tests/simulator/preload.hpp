#pragma once

#include <cuda.h>

#include <string_view>

#include "platform/preload_link.hpp"

// Stands in for libquarry-preload, once `preload` has been called.
namespace quarry::sim {

[[nodiscard]] bool is_preloaded();

/// The hook for the simulated form of a driver function, or the count of hooks if there is none.
constexpr std::size_t hook_for(std::string_view name) {
  if (name == "cuCtxSynchronize") return detail::hook_of(name);
  std::size_t found = detail::hooked_names.size();
  for (std::size_t hook = 0; hook < detail::hooked_names.size(); ++hook) {
    const std::string_view hooked = detail::hooked_names[hook];
    if (hooked.starts_with(name) && hooked.substr(name.size()) == "_v2") return hook;
    if (hooked == name) found = hook;
  }
  return found;
}

template <class... Arguments>
CUresult call_through_hook(std::size_t hook, Arguments... arguments) {
  using Function = CUresult (*)(Arguments...);
  const detail::ServedCalls& served = *quarry_preload_link.served;
  if (const auto handler = reinterpret_cast<Function>(served.handlers.at(hook))) {
    const CUresult status = handler(arguments...);
    if (static_cast<int>(status) != detail::ServedCalls::passed_on) return status;
  }
  const auto original = reinterpret_cast<Function>(quarry_preload_link.originals.at(hook).load());
  CUresult status = original(arguments...);
  for (int retries = 0; status == CUDA_ERROR_OUT_OF_MEMORY && served.make_room(retries);
       ++retries) {
    status = original(arguments...);
  }
  return status;
}

}  // namespace quarry::sim
