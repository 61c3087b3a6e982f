#include "simulator/simulator.hpp"

#include <algorithm>
#include <cstring>
#include <ostream>
#include <utility>

#include "simulator/model.hpp"

namespace quarry::sim {
namespace {

Bytes bytes_of(std::uint32_t pattern) {
  Bytes bytes(sizeof(pattern));
  std::memcpy(bytes.data(), &pattern, sizeof(pattern));
  return bytes;
}

template <class MakeWork>
cudaError_t launch_test_kernel(cudaStream_t stream, MakeWork make_work) {
  return context_call("a test kernel", Injection::never,
                      [&] { launch_kernel(stream, make_work()); });
}

}  // namespace

void leave_free(int device, std::size_t bytes) {
  const Lock lock;
  Gpu& gpu = gpu_at(device);
  const std::size_t unused = device_bytes - gpu.used_bytes;
  gpu.foreign_bytes = unused - std::min(unused, bytes);
}

void set_evictable(int device, std::size_t bytes) {
  const Lock lock;
  gpu_at(device).evictable_bytes = bytes;
}

void remove_driver() {
  const Lock lock;
  machine().process_error = static_cast<CUresult>(cudaErrorInsufficientDriver);
}

void remove_driver_function(std::string_view function) {
  const Lock lock;
  machine().missing_functions.emplace(function);
}

void let_frees_return_early() {
  const Lock lock;
  machine().frees_return_early = true;
}

void around_next_call(std::string_view function, std::function<void()> before,
                      std::function<void()> after) {
  const test::HostHeapExemption exemption;
  this_thread().interruption = new Interruption{function, std::move(before), std::move(after)};
}

bool is_fit_for_rdma(const void* pointer) {
  const Lock lock;
  const Mapping* mapping = mapping_of(reinterpret_cast<CUdeviceptr>(pointer));
  return mapping != nullptr && mapping->storage->properties.allocFlags.gpuDirectRDMACapable != 0;
}

bool is_exportable(const void* pointer) {
  const Lock lock;
  const Mapping* mapping = mapping_of(reinterpret_cast<CUdeviceptr>(pointer));
  return mapping != nullptr && mapping->storage->properties.requestedHandleTypes != 0;
}

bool is_one_chunk(const void* pointer, std::size_t bytes) {
  const Lock lock;
  const auto address = reinterpret_cast<CUdeviceptr>(pointer);
  return mapping_of(address) != nullptr && mapping_of(address) == mapping_of(address + bytes - 1);
}

CUcontext create_context(bool is_green) {
  const Lock lock;
  return reinterpret_cast<CUcontext>(
      &machine().other_contexts.emplace_back(&current_gpu(), machine().next_id(), is_green));
}

void set_sticky_error(int device, cudaError_t error) {
  const Lock lock;
  wait_for(gpu_at(device));
  gpu_at(device).sticky_error = static_cast<CUresult>(error);
}

cudaError_t launch(cudaStream_t stream, std::chrono::nanoseconds duration) {
  return launch_test_kernel(stream, [&] { return Work{.duration = duration}; });
}

cudaError_t launch_write(cudaStream_t stream, void* pointer, std::size_t bytes,
                         std::uint32_t pattern) {
  return launch_test_kernel(stream, [&] {
    return fill_work(reinterpret_cast<CUdeviceptr>(pointer), bytes, bytes_of(pattern));
  });
}

cudaError_t launch_check(cudaStream_t stream, const void* pointer, std::size_t bytes,
                         std::uint32_t pattern, std::function<void(bool)> on_result) {
  return launch_test_kernel(stream, [&] {
    return Work{{{reinterpret_cast<CUdeviceptr>(pointer), bytes, false}},
                [pattern, on_result = std::move(on_result)](std::span<const View> views) {
                  on_result(views[0].load().repeats(bytes_of(pattern)));
                }};
  });
}

void finish_work() {
  const Lock lock;
  for (Gpu& gpu : machine().gpus) wait_for(gpu);
}

std::size_t calls(std::string_view function) {
  const Lock lock;
  const auto found = machine().calls.find(function);
  return found == machine().calls.end() ? 0 : found->second;
}

std::size_t calls() {
  const Lock lock;
  std::size_t total = 0;
  for (const auto& [function, count] : machine().calls) total += count;
  return total;
}

Usage usage() {
  const Lock lock;
  const Machine& m = machine();
  Usage usage{.address_ranges = m.reservations.size(),
              .chunks = m.chunks.size(),
              .memory_pools = m.memory_pools.size(),
              .streams = m.streams.size(),
              .events = m.events.size(),
              .graphs = m.graphs.size() + m.executables.size(),
              .user_objects = m.live_user_objects};
  for (const Gpu& gpu : m.gpus) {
    usage.bytes += gpu.used_bytes;
    if (gpu.default_pool != nullptr) --usage.memory_pools;
  }
  for (const auto& [address, mapping] : m.mappings) {
    ++(mapping.origin == Mapping::Origin::virtual_memory ? usage.mappings : usage.allocations);
  }
  return usage;
}

std::ostream& operator<<(std::ostream& out, const Usage& usage) {
  return out << usage.bytes << " bytes, " << usage.allocations << " allocations, "
             << usage.address_ranges << " address ranges, " << usage.chunks << " chunks, "
             << usage.mappings << " mappings, " << usage.memory_pools << " memory pools, "
             << usage.streams << " streams, " << usage.events << " events, " << usage.graphs
             << " graphs, " << usage.user_objects << " user objects";
}

std::size_t bytes_in_use(int device) {
  const Lock lock;
  return gpu_at(device).used_bytes;
}

FailingCall::FailingCall(std::size_t k, cudaError_t error, std::string_view function)
    : remaining_(k), error_(error), function_(function) {
  this_thread().failing_call = this;
}

FailingCall::~FailingCall() { this_thread().failing_call = nullptr; }

cudaError_t FailingCall::intercept(std::string_view function) {
  if (remaining_ == 0 || (!function_.empty() && function != function_)) return cudaSuccess;
  if (--remaining_ != 0) return cudaSuccess;
  failed_ = function;
  return error_;
}

ExpectedViolations::ExpectedViolations() {
  const Lock lock;
  machine().expected_violations = &seen_;
}

ExpectedViolations::~ExpectedViolations() {
  const Lock lock;
  machine().expected_violations = nullptr;
}

std::vector<std::string> ExpectedViolations::seen() const {
  const Lock lock;
  return seen_;
}

}  // namespace quarry::sim
