#include "benchmark/contender.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <filesystem>

#include <quarry/strategy.hpp>

#include "benchmark/peers/cuda.hpp"

namespace quarry::bench {

std::optional<std::string> Contender::load() {
  if (module.empty()) return std::nullopt;
  const auto file = std::filesystem::read_symlink("/proc/self/exe").replace_filename(module);
  if (!exists(file)) return "the benchmark was built without it (see tools/bench --help)";
  void* const library = dlopen(file.c_str(), RTLD_NOW);
  if (library == nullptr) return dlerror();
  make_peer = reinterpret_cast<MakeTarget*>(dlsym(library, function.c_str()));
  if (make_peer == nullptr) return dlerror();
  return std::nullopt;
}

std::unique_ptr<tools::Target> Contender::make(const Setup& setup) const {
  if (peer()) return std::unique_ptr<tools::Target>(make_peer(setup));
  std::string full_spec = spec;
  if (setup.limit) {
    full_spec += spec.find(':') == std::string::npos ? ':' : ',';
    full_spec += "limit=" + std::to_string(*setup.limit);
  }
  return std::make_unique<tools::QuarryTarget>(make_allocator(setup.device(), full_spec),
                                               setup.streams, handles);
}

std::vector<Contender> all_contenders(Device device) {
  const Contender pool{.name = rows::pool, .spec = "pool"};
  const Contender direct{.name = rows::direct, .spec = "direct", .slow = true, .main = false};
  if (device.is_host()) return {pool, direct};

  const auto bare = tools::Handles::bare;
  const std::string rmm = "quarry-bench-rmm.so";
  const std::string pytorch = "quarry-bench-pytorch.so";
  // They run in this order, and a machine's speed drifts. So each is near what it is compared with.
  return {
      {.name = rows::cuda_malloc_async, .make_peer = make_cuda_malloc_async, .has_limit = false},
      {.name = rows::async, .spec = "async", .main = false},
      pool,
      {.name = rows::lasting_pool, .spec = "pool:lasting_streams", .handles = bare, .main = false},
      {.name = rows::bare_pool, .spec = "pool", .handles = bare, .main = false},
      {.name = rows::rmm_pool, .module = rmm, .function = "make_rmm_pool"},
      {.name = "rmm-arena",
       .module = rmm,
       .function = "make_rmm_arena",
       .grows = false,
       .main = false},
      {.name = "pytorch", .module = pytorch, .function = "make_pytorch", .outlives_streams = false},
      {.name = rows::pytorch_expandable,
       .module = pytorch,
       .function = "make_pytorch_expandable",
       .outlives_streams = false},
      {.name = "caching", .spec = "caching", .main = false},
      {.name = "cub", .make_peer = make_cub, .has_limit = false, .main = false},
      direct,
      {.name = rows::cuda_malloc,
       .make_peer = make_cuda_malloc,
       .has_limit = false,
       .slow = true,
       .main = false},
  };
}

Contender find_contender(const std::string& name) {
  const std::vector<Contender> known = all_contenders(0);
  const auto found = std::ranges::find(known, name, &Contender::name);
  return found != known.end() ? *found : Contender{.name = name, .spec = name};
}

}  // namespace quarry::bench
