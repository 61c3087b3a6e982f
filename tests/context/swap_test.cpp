// Contexts and buffers over every strategy: who keeps what alive, and swapping at any time.

#include <deque>
#include <optional>
#include <thread>
#include <vector>

#include "harness/conformance.hpp"

namespace quarry::test {
namespace {

TEST_P(EveryStrategy, GetsItsBuffersBackAfterASwap) {
  const Context context = new_context();
  auto older = context.allocate<char>(1000);
  const Pattern pattern = fresh_pattern(older);
  write(device(), stream(), pattern);

  context.set_allocator(subject().spec());
  const auto newer = context.allocate<char>(500);
  write(device(), stream(), fresh_pattern(newer));
  check(device(), stream(), pattern);
  EXPECT_EQ(stats().live_bytes, 1000U);
  older = {};
  EXPECT_EQ(stats().live_bytes, 0U);
  EXPECT_EQ(context.allocator()->stats().live_bytes, 500U);
}

TEST_P(EveryStrategy, IsKeptAliveWithItsStreamByABufferThatOutlivesItsContext) {
  std::optional<Context> context = Context::create(device());
  context->set_allocator(subject().spec());
  const std::weak_ptr<Allocator> watched = context->allocator();
  const cudaStream_t handle = context->stream();
  auto buffer = context->allocate<char>(1_MiB);
  context.reset();

  const Pattern pattern = fresh_pattern(buffer);
  write(device(), handle, pattern);
  check(device(), handle, pattern);
  EXPECT_FALSE(watched.expired());
  buffer = {};
  EXPECT_TRUE(watched.expired());
}

TEST_P(EveryStrategy, IsNotKeptAliveByAThreadThatOnceUsedIt) {
  const Context context = new_context();
  const std::weak_ptr<Allocator> watched = std::exchange(allocator, nullptr);
  std::ignore = context.allocate<char>(1_MiB);
  std::jthread([&] { context.set_allocator("direct"); }).join();
  EXPECT_TRUE(watched.expired());
}

TEST_P(EveryStrategy, GivesItsCacheBackOnceNoContextUsesIt) {
  const Context first = new_context();
  std::optional<Context> second = new_context();
  auto survivor = first.allocate<char>(1_KiB);
  std::ignore = first.allocate<char>(128_MiB);
  const std::size_t cached = stats().reserved_bytes;

  first.set_allocator(allocator);
  first.set_allocator("direct");
  EXPECT_EQ(stats().reserved_bytes, cached);
  second.reset();
  EXPECT_LE(stats().reserved_bytes, 32_MiB);
  survivor = {};
  EXPECT_EQ(stats().reserved_bytes, 0U);
}

TEST_P(EveryStrategy, FreesAMovedBufferOnce) {
  auto first = new_context().allocate<char>(1000);
  Buffer<char> second = std::move(first);
  first = {};
  EXPECT_EQ(stats().deallocations, 0U);
  second = {};
  EXPECT_EQ(stats().deallocations, 1U);
}

TEST_P(EveryStrategy, KeepsSixteenThreadsPatternsApartWhileAnotherSwaps) {
  const Context shared = new_context();
  std::vector<Context> contexts;
  contexts.reserve(16);
  for (int i = 0; i < 16; ++i) contexts.push_back(i % 2 == 0 ? shared : Context::create(device()));
  for (const Context& context : contexts) context.set_allocator(allocator);

  const std::jthread swapper([&](const std::stop_token& stop) {
    for (int round = 0; !stop.stop_requested(); ++round) {
      const auto next = round % 2 == 0 ? subject().make() : allocator;
      for (const Context& context : contexts) context.set_allocator(next);
      std::this_thread::sleep_for(std::chrono::microseconds(500));
    }
  });
  const int rounds = subject().asynchronous() ? 200 : 20;
  std::vector<std::jthread> threads;
  threads.reserve(contexts.size());
  for (const Context& context : contexts) {
    threads.emplace_back([&] {
      std::deque<std::pair<Buffer<char>, Pattern>> held;
      for (int round = 0; round < rounds; ++round) {
        auto buffer = context.allocate<char>(1_KiB << (round % 5));
        const Pattern pattern = fresh_pattern(buffer);
        write(device(), context.stream(), pattern);
        held.emplace_back(std::move(buffer), pattern);
        if (held.size() < 3) continue;
        check(device(), context.stream(), held.front().second);
        held.pop_front();
      }
    });
  }
}

}  // namespace
}  // namespace quarry::test
