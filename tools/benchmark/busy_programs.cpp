#include "benchmark/busy_programs.hpp"

#include <cuda_runtime_api.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <optional>

#include <quarry/error.hpp>

#include "benchmark/spin.hpp"
#include "benchmark/workloads.hpp"

namespace quarry::bench {
namespace {

using namespace std::chrono_literals;
using tools::Seconds;

struct Block {
  void* pointer;
  std::size_t bytes;
};

/// Runs `work` on a new thread that has the device current. The future waits for it as it ends.
template <class Work>
auto on_new_thread(const Busy& busy, Work work) {
  return std::async(std::launch::async, [device = busy.streams.front().device(), work] {
    const DeviceGuard guard(device);
    return work();
  });
}

/// Allocates a block of each size, queues a kernel, and frees them behind it. `target` knows
/// `stream` as `number`.
void queue_job(tools::Target& target, std::size_t number, const Stream& stream,
               const std::vector<std::size_t>& sizes, std::chrono::nanoseconds kernel_time) {
  std::vector<Block> blocks;
  blocks.reserve(sizes.size());
  for (const std::size_t bytes : sizes) blocks.push_back({target.allocate(bytes, number), bytes});
  spin(stream, kernel_time, blocks.back().pointer, blocks.back().bytes);
  for (const Block& block : blocks) target.deallocate(block.pointer, block.bytes, number);
}

/// A queue that is kept full until it is closed, so that the same number of blocks is live on every
/// allocator, however fast it is.
class FullQueue {
 public:
  explicit FullQueue(std::size_t length) : length_(length) {}

  void push(Block block) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return blocks_.size() < length_ || closed_; });
    blocks_.push_back(block);
    changed_.notify_all();
  }

  /// Returns nothing once the queue is closed and empty.
  std::optional<Block> pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return blocks_.size() >= length_ || closed_; });
    if (blocks_.empty()) return std::nullopt;
    const Block block = blocks_.front();
    blocks_.pop_front();
    changed_.notify_all();
    return block;
  }

  /// From now on nobody waits.
  void close() {
    const std::scoped_lock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

 private:
  std::size_t length_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Block> blocks_;
  bool closed_ = false;
};

}  // namespace

Seconds run_pipeline(const Busy& busy, std::span<std::byte> pinned) {
  constexpr std::size_t streams = 3;
  constexpr std::size_t batches = 12;
  const std::size_t bytes = pinned.size();
  const tools::Stopwatch watch;
  for (std::size_t batch = 0; batch < batches; ++batch) {
    const std::size_t number = batch % streams;
    const Stream& stream = busy.streams[number];
    void* const input = busy.target.allocate(bytes, number);
    void* const output = busy.target.allocate(bytes, number);
    // Nobody reads the values, so all the copies can share the host's buffer.
    check_cuda(cudaMemcpyAsync(input, pinned.data(), bytes, cudaMemcpyDefault, stream),
               "uploading");
    spin(stream, 20ms, output, bytes, Width::whole_gpu);
    check_cuda(cudaMemcpyAsync(pinned.data(), output, bytes, cudaMemcpyDefault, stream),
               "downloading");
    busy.target.deallocate(input, bytes, number);
    busy.target.deallocate(output, bytes, number);
  }
  tools::synchronize(busy.streams);
  return watch.elapsed();
}

Seconds run_jobs(const Busy& busy) {
  constexpr std::size_t jobs = 400;
  const std::vector<std::size_t> sizes(4, 256 * mib);
  const tools::Stopwatch watch;
  for (std::size_t job = 0; job < jobs; ++job) {
    const std::size_t number = job % busy_streams;
    queue_job(busy.target, number, busy.streams[number], sizes, 1ms);
  }
  tools::synchronize(busy.streams);
  return watch.elapsed();
}

Seconds run_urgent(const Busy& busy) {
  constexpr std::size_t background_streams = 4;
  constexpr std::size_t urgent_number = background_streams;
  constexpr std::size_t rounds_queued_ahead = 3;
  const std::vector<std::size_t> temporaries(4, 512 * mib);
  const auto queue_rounds = [&] {
    for (std::size_t job = 0; job < rounds_queued_ahead * background_streams; ++job) {
      const std::size_t number = job % background_streams;
      queue_job(busy.target, number, busy.streams[number], temporaries, 50ms);
    }
  };
  const auto wait_for_rounds = [&] {
    for (std::size_t number = 0; number < background_streams; ++number) {
      busy.streams[number].synchronize();
    }
  };

  // So the first urgent request finds gigabytes that are free, but only behind the long kernels.
  queue_rounds();
  auto background = on_new_thread(busy, [&] {
    wait_for_rounds();
    queue_rounds();
    wait_for_rounds();
  });

  Random random;
  const Sizes sizes = log_uniform(kib, 4 * mib);
  const Stream& stream = busy.streams[urgent_number];
  Seconds worst{};
  do {
    const tools::Stopwatch watch;
    queue_job(busy.target, urgent_number, stream, {sizes(random, 0)}, 20us);
    stream.synchronize();
    worst = std::max(worst, watch.elapsed());
  } while (background.wait_for(0s) != std::future_status::ready);
  background.get();
  return worst;
}

bool run_brief(const Busy& busy, Seconds patience) {
  constexpr std::size_t threads = 1600;
  const auto live_briefly = [&](std::size_t thread) {
    Random random(thread);
    std::vector<std::size_t> sizes(20);
    std::ranges::generate(sizes,
                          [&, draw = log_uniform(kib, 32 * mib)] { return draw(random, 0); });

    const std::size_t number = thread % busy_streams;
    const Stream stream = Stream::create(busy.streams[number].device());
    busy.target.replace_stream(number, stream);
    queue_job(busy.target, number, stream, sizes, 100us);
    stream.synchronize();
    busy.target.replace_stream(number, busy.streams[number]);  // So that the new one ends here.
  };

  const tools::Stopwatch watch;
  for (std::size_t first = 0; first < threads; first += busy_streams) {
    if (watch.elapsed() > patience) return false;
    std::vector<std::future<void>> running;
    for (std::size_t thread = first; thread < first + busy_streams; ++thread) {
      running.push_back(on_new_thread(busy, [&, thread] { live_briefly(thread); }));
    }
    for (auto& thread : running) thread.get();
  }
  return true;
}

bool run_feed(const Busy& busy, Seconds patience) {
  constexpr std::size_t blocks_of_a_producer = 2000;
  FullQueue queue(32);
  const tools::Stopwatch watch;
  const auto produce = [&](std::size_t number) {
    Random random(number);
    const Sizes sizes = log_uniform(mib, 128 * mib);
    for (std::size_t i = 0; i < blocks_of_a_producer; ++i) {
      if (watch.elapsed() > patience) return false;
      const std::size_t bytes = sizes(random, 0);
      const Block block{busy.target.allocate(bytes, number), bytes};
      spin(busy.streams[number], 50us, block.pointer, block.bytes);
      busy.streams[number].synchronize();
      queue.push(block);
    }
    return true;
  };
  const auto consume = [&](std::size_t number) {
    try {
      while (const std::optional<Block> block = queue.pop()) {
        spin(busy.streams[number], 50us, block->pointer, block->bytes);
        busy.target.deallocate(block->pointer, block->bytes, number);
        busy.streams[number].synchronize();
      }
    } catch (...) {
      queue.close();
      throw;
    }
  };

  std::array consumers{on_new_thread(busy, [&] { consume(2); }),
                       on_new_thread(busy, [&] { consume(3); })};
  std::array producers{on_new_thread(busy, [&] { return produce(0); }),
                       on_new_thread(busy, [&] { return produce(1); })};
  for (const auto& producer : producers) producer.wait();
  queue.close();
  for (auto& consumer : consumers) consumer.get();
  bool complete = true;
  for (auto& producer : producers) complete &= producer.get();
  return complete;
}

}  // namespace quarry::bench
