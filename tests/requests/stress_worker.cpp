#include "requests/stress_worker.hpp"

#include <algorithm>
#include <utility>

#include "harness/conformance.hpp"
#include "harness/platform.hpp"

namespace quarry::test::stress {
namespace {

constexpr std::size_t most_batches = 12;

/// On a real GPU the other strategies take up to a thousand times as long, and get short turns.
std::uint64_t turn_length(const Subject& subject, std::uint64_t total) {
  if (subject.strategy == "pool" && subject.asynchronous()) return total / 16;
  return subject.asynchronous() ? std::min<std::uint64_t>(total / 64, 5000) : 200;
}

}  // namespace

Arena::Arena(Device device, std::uint64_t length)
    : device(device), length(length), context(Context::create(device)) {
  for (const Subject& subject : subjects_on(device)) {
    turns.push_back({subject.make(), turn_length(subject, length)});
    if (pool == nullptr && subject.strategy == "pool") pool = turns.back().allocator;
  }
  count(0);
}

void Arena::count(std::uint64_t done) {
  // Relaxed, so that the counters do not order the threads and hide their races.
  constexpr auto relaxed = std::memory_order_relaxed;
  const std::uint64_t now = operations.fetch_add(done, relaxed) + done;
  std::uint64_t end = end_of_turn.load(relaxed);
  if (now < end || !end_of_turn.compare_exchange_strong(end, UINT64_MAX, relaxed)) return;
  const Turn& turn = turns[swaps.fetch_add(1, relaxed) % turns.size()];
  context.set_allocator(turn.allocator);
  end_of_turn.store(now + turn.length, relaxed);
}

Worker::Worker(Arena& arena, std::uint32_t seed)
    : arena_(&arena),
      device_(arena.device),
      random_(seed),
      streams_{Stream::create(device_), Stream::create(device_), Stream::create(device_)} {}

void Worker::run() {
  fragment(arena_->pool);
  while (arena_->operations.load(std::memory_order_relaxed) < arena_->length) step();
  while (!batches_.empty()) retire(take_any_batch());
  const std::scoped_lock lock(arena_->parcel_mutex);
  for (Arena::Parcel& parcel : std::exchange(arena_->parcels, {})) {
    streams_[0].wait(parcel.written);
    parcel.batch.stream = streams_[0];
    retire(std::move(parcel.batch));
  }
}

void Worker::step() {
  // Trims and limits wait for the device, so a long run has no more of them than a short one.
  const std::uint64_t rarely = std::max<std::uint64_t>(50, arena_->length / 2500);
  if (one_in(rarely)) arena_->turns[random_() % arena_->turns.size()].allocator->trim();
  if (one_in(rarely)) squeeze();
  if (one_in(4 * rarely)) fragment(arena_->pool);
  if (one_in(rarely / 8 + 50) && !device_.is_host()) capture();
  if (one_in(40)) replace_a_stream();
  if (one_in(20)) pick_stream().synchronize();
  if (one_in(10)) use_buffers();

  if (batches_.size() <= random_() % most_batches) {
    batches_.push_back(make_batch(pick_stream(), max_patterns));
  } else if (one_in(8)) {
    exchange_a_parcel();
  } else if (one_in(16)) {
    read_on_a_second_stream();
  } else {
    Batch batch = take_any_batch();
    if (one_in(4)) move_to(batch, pick_stream());
    retire(std::move(batch));
  }
}

std::size_t Worker::pick_size() {
  const std::size_t ceiling = one_in(500)  ? 12_MiB
                              : one_in(20) ? 1_MiB
                                           : 64_KiB >> (random_() % 12);
  return 1 + (random_() % ceiling);
}

StreamRef Worker::pick_path(const Stream& stream) {
  return via(one_in(8) ? Path::bare : Path::shared, stream);
}

std::shared_ptr<void> Worker::maybe_fail_a_call() {
  if (!one_in(10)) return nullptr;
  return fail_call(1 + (random_() % 20), one_in(2) ? cudaErrorMemoryAllocation : cudaErrorUnknown);
}

Batch Worker::make_batch(const Stream& stream, std::size_t most) {
  Batch batch{arena_->context.allocator(), stream};
  const StreamRef on = pick_path(stream);
  const std::size_t count = 1 + (random_() % most);
  {
    const auto failure = maybe_fail_a_call();
    try {
      while (batch.blocks.size() < count) {
        const std::size_t bytes = pick_size();
        const std::size_t alignment = one_in(50) ? 8_KiB : default_alignment;
        batch.blocks.push_back({batch.allocator->allocate(bytes, on, alignment), bytes,
                                static_cast<std::uint32_t>(random_())});
      }
    } catch (const OutOfMemory&) {
      ++arena_->refusals;
    } catch (const CudaError&) {
      if (!failure) throw;
      ++arena_->refusals;
    }
  }
  write(device_, stream, batch.blocks);
  arena_->count(batch.blocks.size());
  return batch;
}

Batch Worker::take_any_batch() {
  std::swap(batches_[random_() % batches_.size()], batches_.back());
  Batch batch = std::move(batches_.back());
  batches_.pop_back();
  return batch;
}

void Worker::retire(Batch batch) {
  check(device_, batch.stream, batch.blocks);
  const StreamRef on = pick_path(batch.stream);
  std::ranges::shuffle(batch.blocks, random_);
  {
    const auto failure = maybe_fail_a_call();
    for (const Pattern& block : batch.blocks) {
      batch.allocator->deallocate(block.pointer, block.bytes, on);
    }
  }
  arena_->count(batch.blocks.size());
}

void Worker::move_to(Batch& batch, const Stream& stream) {
  stream.wait(Event(batch.stream));
  batch.stream = stream;
}

// The context, and so its stream, is shared with the other threads, which swap its allocator.
void Worker::use_buffers() {
  const Context& context = arena_->context;
  std::vector<Buffer<std::byte>> buffers;
  std::vector<Pattern> patterns;
  try {
    for (std::size_t count = 1 + (random_() % max_patterns); count != 0; --count) {
      patterns.push_back(
          fresh_pattern(buffers.emplace_back(context.allocate<std::byte>(pick_size()))));
    }
  } catch (const OutOfMemory&) {
    ++arena_->refusals;
  }
  write(device_, context.stream(), patterns);
  check(device_, context.stream(), patterns);
  arena_->count(2 * buffers.size());
}

void Worker::read_on_a_second_stream() {
  Batch batch = take_any_batch();
  const Stream reader = pick_stream();
  reader.wait(Event(batch.stream));
  for (const Pattern& block : batch.blocks) batch.allocator->use_on(block.pointer, reader);
  check(device_, reader, batch.blocks, std::chrono::microseconds(20));
  retire(std::move(batch));
}

void Worker::exchange_a_parcel() {
  Batch batch = take_any_batch();
  Event written(batch.stream);
  Arena::Parcel parcel{std::move(batch), std::move(written)};
  {
    const std::scoped_lock lock(arena_->parcel_mutex);
    if (arena_->parcels.size() < 4) return arena_->parcels.push_back(std::move(parcel));
    std::swap(parcel, arena_->parcels[random_() % 4]);
  }
  parcel.batch.stream = pick_stream();
  parcel.batch.stream.wait(parcel.written);
  batches_.push_back(std::move(parcel.batch));
}

// The first stream stays one that can be captured. The old one lasts until its last batch goes.
void Worker::replace_a_stream() {
  const std::size_t index = random_() % streams_.size();
  if (index != 0 && one_in(4)) {
    streams_[index] = Stream::borrow(device_, one_in(2) ? cudaStreamLegacy : cudaStreamPerThread);
  } else {
    streams_[index] = Stream::create(device_);
  }
}

void Worker::squeeze() {
  const std::scoped_lock lock(arena_->limit_mutex);
  const auto allocator = arena_->context.allocator();
  const Stats now = allocator->stats();
  allocator->set_limit(one_in(2) ? now.reserved_bytes : now.live_bytes + 32_MiB);
  for (int round = 0; round < 3; ++round) {
    batches_.push_back(make_batch(pick_stream(), max_patterns));
  }
  allocator->set_limit(std::nullopt);
}

// Fills a limit with large blocks and frees every other one. What it then asks for fits no hole.
void Worker::fragment(const std::shared_ptr<Allocator>& allocator) {
  const std::scoped_lock lock(arena_->limit_mutex);
  allocator->trim();
  allocator->set_limit(allocator->stats().reserved_bytes + 64_MiB);
  std::vector<Batch> held;
  const auto fill = [&](std::size_t bytes) {
    try {
      for (;;) {
        Batch batch{allocator, pick_stream()};
        batch.blocks.push_back({allocator->allocate(bytes, batch.stream), bytes,
                                static_cast<std::uint32_t>(random_())});
        write(device_, batch.stream, batch.blocks);
        held.push_back(std::move(batch));
        arena_->count(1);
      }
    } catch (const OutOfMemory&) {
      ++arena_->refusals;
    }
  };
  fill(8_MiB);
  const std::size_t filled = held.size();
  for (std::size_t index = 0; index < filled; index += 2) retire(held[index]);
  fill(9_MiB + (random_() % 8_MiB));
  allocator->set_limit(std::nullopt);
  for (std::size_t index = 0; index < held.size(); ++index) {
    if (index >= filled || index % 2 != 0) retire(held[index]);
  }
}

void Worker::capture() {
  const Stream stream = streams_[0];
  Batch older = make_batch(stream, 4);
  const std::scoped_lock lock(arena_->graph_mutex);
  Capture capture(stream,
                  one_in(2) ? cudaStreamCaptureModeGlobal : cudaStreamCaptureModeThreadLocal);
  retire(std::move(older));
  retire(make_batch(stream, 4));
  retire(make_batch(stream, 4));
  Batch results = make_batch(stream, 4);
  const Executable executable = instantiate(capture.end());
  ok(cudaGraphLaunch(executable.get(), stream));
  batches_.push_back(make_batch(pick_stream(), max_patterns));
  ok(cudaGraphLaunch(executable.get(), stream));
  batches_.push_back(std::move(results));
}

}  // namespace quarry::test::stress
