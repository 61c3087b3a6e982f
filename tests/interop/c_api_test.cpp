// quarry.h, and PyTorch's callbacks as they behave in a process without PyTorch. All of them act on
// the standard contexts, which last as long as the process, so each test has one to itself.

#include <limits>
#include <thread>

#include <quarry/quarry.h>
#include <quarry/interop/pytorch.hpp>

#include "harness/child.hpp"
#include "harness/conformance.hpp"
#include "harness/errors.hpp"

extern "C" int c_example(int device, cudaStream_t stream, quarry_stats* seen);

namespace quarry::test {
namespace {

#define EXPECT_OK(call) EXPECT_EQ(call, QUARRY_SUCCESS) << quarry_last_error()

#define EXPECT_FAILURE(call, status, cause) \
  EXPECT_EQ(call, status);                  \
  EXPECT_THAT(quarry_last_error(), HasSubstr(cause))

quarry_stats stats_of(int device) {
  quarry_stats stats{};
  EXPECT_OK(quarry_get_stats(device, &stats));
  return stats;
}

Pattern take(int device, std::size_t bytes, cudaStream_t stream = nullptr) {
  void* pointer = nullptr;
  EXPECT_OK(quarry_allocate(device, bytes, stream, &pointer));
  return fresh_pattern(pointer, bytes);
}

class CApi : public OnEachDevice {
 protected:
  static int number() { return device().is_host() ? QUARRY_HOST : device().ordinal(); }
};

TEST_P(CApi, RunsTheManualsExample) {
  in_child([] {
    quarry_stats seen{};
    EXPECT_EQ(c_example(number(), nullptr, &seen), 0);
    EXPECT_EQ(seen.live_bytes, 1_MiB);
    EXPECT_EQ(stats_of(number()).deallocations, 1U);
    EXPECT_EQ(stats_of(number()).reserved_bytes, 0U);
  });
}

TEST_P(CApi, KeepsBlocksAcrossASwapAndTrimsTheOldAllocatorToo) {
  in_child([] {
    EXPECT_OK(quarry_set_allocator(number(), "pool"));
    const auto old = Context::for_device(device()).allocator();
    const Pattern kept = take(number(), 1_MiB);
    const Pattern dropped = take(number(), 64_MiB);
    write(device(), nullptr, kept);

    EXPECT_OK(quarry_set_allocator(number(), "direct"));
    const char* spec = nullptr;
    EXPECT_OK(quarry_get_allocator(number(), &spec));
    EXPECT_STREQ(spec, "direct");
    EXPECT_OK(quarry_free(dropped.pointer, nullptr));
    EXPECT_OK(quarry_trim(number()));
    EXPECT_LT(old->stats().reserved_bytes, 64_MiB);
    EXPECT_TRUE(holds(device(), nullptr, kept));
    EXPECT_OK(quarry_free(kept.pointer, nullptr));
    EXPECT_EQ(old->stats().live_bytes, 0U);
  });
}

TEST_P(CApi, NamesTheCauseOfEachFailureAndChangesNothing) {
  in_child([] {
    EXPECT_STREQ(quarry_last_error(), "");
    EXPECT_OK(quarry_set_allocator(number(), "pool:limit=32MiB"));
    EXPECT_EQ(take(number(), 0).pointer, nullptr);
    EXPECT_OK(quarry_free(nullptr, nullptr));
    void* const freed = take(number(), 1_MiB).pointer;
    EXPECT_OK(quarry_free(freed, nullptr));

    void* out = freed;
    const quarry_status invalid = QUARRY_INVALID_ARGUMENT;
    EXPECT_FAILURE(quarry_free(freed, nullptr), invalid, "not the start of a live block");
    EXPECT_FAILURE(quarry_use_on(freed, nullptr), invalid, "not the start of a live block");
    EXPECT_FAILURE(quarry_set_allocator(number(), "gravel"), invalid, "gravel");
    EXPECT_FAILURE(quarry_set_allocator(number(), nullptr), invalid, "spec is null");
    EXPECT_FAILURE(quarry_get_stats(number(), nullptr), invalid, "stats is null");
    EXPECT_FAILURE(quarry_allocate(number(), 1, nullptr, nullptr), invalid, "pointer is null");
    EXPECT_FAILURE(quarry_trim(std::numeric_limits<int>::min()), invalid, "no device -2147483648");
    EXPECT_FAILURE(quarry_allocate(number(), 33_MiB, nullptr, &out), QUARRY_OUT_OF_MEMORY,
                   "a limit of 32");
    EXPECT_EQ(out, freed);
    std::thread([] { EXPECT_STREQ(quarry_last_error(), ""); }).join();
    EXPECT_OK(quarry_free(take(number(), 30_MiB).pointer, nullptr));
  });
}

QUARRY_RUN_ON_EACH_DEVICE(CApi);

TEST(CApiOnGpus, OrdersAFreeBehindEveryStreamThatUsesTheBlock) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    EXPECT_OK(quarry_set_allocator(QUARRY_CURRENT_GPU, "pool:limit=64MiB"));
    const RawStream home = raw_stream();
    const RawStream reader = raw_stream();
    const Pattern block = take(0, 48_MiB, home.get());
    write(0, home.get(), block);
    drain(0);
    check(0, reader.get(), block, slowly);
    EXPECT_OK(quarry_use_on(block.pointer, reader.get()));
    EXPECT_OK(quarry_free(block.pointer, home.get()));

    const Pattern next = take(0, 48_MiB, home.get());
    EXPECT_EQ(next.pointer, block.pointer);
    write(0, home.get(), next);
    EXPECT_EQ(mismatches(0), 0U);
  });
}

TEST(CApiOnGpus, OpensEachGpusBlocksToTheOthersEvenAfterASwap) {
  QUARRY_NEEDS_PEER_GPUS();
  in_child([] {
    const auto expect_reachable = [](int from, const Pattern& block) {
      const Stream stream = Stream::legacy(from);
      write(from, stream, block);
      EXPECT_TRUE(holds(from, stream, block));
    };
    const Pattern first = take(0, 1_MiB);
    expect_reachable(0, take(1, 1_MiB));
    expect_reachable(1, first);
    EXPECT_OK(quarry_set_allocator(0, "pool"));
    expect_reachable(1, take(0, 1_MiB));
    for (int other = 2; other < gpu_count(); ++other) EXPECT_NE(take(other, 1).pointer, nullptr);
  });
}

Pattern torch_take(std::size_t bytes, const RawStream& stream) {
  return fresh_pattern(quarry_torch_allocate(bytes, 0, stream.get()), bytes);
}

void torch_give(const Pattern& block, const RawStream& stream) {
  quarry_torch_free(block.pointer, block.bytes, 0, stream.get());
}

TEST(TorchCallbacks, ProtectARecordedBlockAndHoldItsOwnStreamBackForNothing) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    EXPECT_OK(quarry_set_allocator(0, "pool:limit=64MiB"));
    const RawStream home = raw_stream();
    const RawStream reader = raw_stream();
    const Pattern block = torch_take(48_MiB, home);
    write(0, home.get(), block);
    EXPECT_TRUE(holds(0, home.get(), block));
    {
      const Busy busy(reader.get());
      check(0, reader.get(), block, slowly);
      quarry_torch_record_stream(block.pointer, reader.get());
      torch_give(block, home);
      ok(cudaStreamSynchronize(home.get()));
      EXPECT_TRUE(busy.still());
    }
    write(0, home.get(), torch_take(48_MiB, home));
    EXPECT_EQ(mismatches(0), 0U);
  });
}

TEST(TorchCallbacks, OrderARecordedBlockBehindItsOwnStreamToo) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    EXPECT_OK(quarry_set_allocator(0, "pool:limit=64MiB"));
    const RawStream home = raw_stream();
    const RawStream other = raw_stream();
    const Pattern block = torch_take(48_MiB, home);
    write(0, home.get(), block);
    check(0, home.get(), block, slowly);
    quarry_torch_record_stream(block.pointer, other.get());
    torch_give(block, home);
    write(0, other.get(), torch_take(48_MiB, other));
    EXPECT_EQ(mismatches(0), 0U);
  });
}

TEST(TorchCallbacks, NeverTouchAStreamOnceItsBlocksAreGone) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    EXPECT_OK(quarry_set_allocator(0, "pool:limit=64MiB"));
    for (int round = 0; round < 4; ++round) {
      const RawStream stream = raw_stream();
      const RawStream recorded = raw_stream();
      const Pattern block = torch_take(48_MiB, stream);
      write(0, stream.get(), block);
      check(0, stream.get(), block, slowly);
      if (round % 2 == 0) quarry_torch_record_stream(block.pointer, recorded.get());
      torch_give(block, stream);
    }
    quarry_torch_empty_cache();
    EXPECT_EQ(stats_of(0).reserved_bytes, 0U);
    EXPECT_EQ(mismatches(0), 0U);
  });
}

TEST(TorchCallbacks, IgnoreEmptyAndForeignMemoryAndThrowWhenThereIsNone) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    const RawStream stream = raw_stream();
    const Pattern empty = torch_take(0, stream);
    EXPECT_EQ(empty.pointer, nullptr);
    quarry_torch_record_stream(empty.pointer, stream.get());
    quarry_torch_record_stream(raw_memory(1_KiB).get(), stream.get());
    torch_give(empty, stream);

    const std::size_t total = Device(0).memory().total_bytes;
    quarry_torch_set_memory_fraction(0.25, 0);
    EXPECT_THROW(quarry_torch_set_memory_fraction(1.5, 0), InvalidArgument);
    EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, torch_take(total / 2, stream)), HasSubstr("limit"));
  });
}

void allow_tensors(std::size_t bytes) {
  const auto total = static_cast<double>(Device(0).memory().total_bytes);
  quarry_torch_set_memory_fraction((static_cast<double>(bytes) + 0.5) / total, 0);
}

TEST(TorchCallbacks, RefuseInTheWordsThatProgramsMatch) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    const RawStream stream = raw_stream();
    allow_tensors(64_MiB);
    std::ignore = torch_take(40_MiB, stream);
    EXPECT_THAT(QUARRY_MESSAGE(OutOfMemory, torch_take(30_MiB, stream)),
                ::testing::ContainsRegex(
                    "^CUDA out of memory. Tried to allocate 30.00 MiB. GPU 0 has a total capacity "
                    "of [0-9.]+ GiB of which [0-9.]+ .iB is free. 64.00 MiB allowed; Of the "
                    "allocated memory 40.00 MiB is allocated by PyTorch, and .* is reserved by"));
  });
}

TEST(TorchCallbacks, LimitTensorsAloneByTheirFraction) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    const RawStream stream = raw_stream();
    allow_tensors(64_MiB);
    const Context context = Context::for_device(0);
    context.set_allocator("pool");
    std::ignore = context.allocator()->allocate(1, context.stream());
    void* const other = context.allocator()->allocate(200_MiB, context.stream());
    const Pattern tensor = torch_take(64_MiB, stream);
    EXPECT_THROW(torch_take(1_MiB, stream), OutOfMemory);
    context.allocator()->deallocate(other, 200_MiB, context.stream());
    context.synchronize();
    EXPECT_THROW(torch_take(1_MiB, stream), OutOfMemory);
    torch_give(tensor, stream);
    torch_give(torch_take(64_MiB, stream), stream);
  });
}

TEST(TorchCallbacks, ServeFromTheCacheAfterTheFractionIsLowered) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    const RawStream stream = raw_stream();
    torch_give(torch_take(200_MiB, stream), stream);
    allow_tensors(64_MiB);
    torch_give(torch_take(180_MiB, stream), stream);
    quarry_torch_empty_cache();
    EXPECT_THROW(torch_take(180_MiB, stream), OutOfMemory);
  });
}

TEST(TorchCallbacks, MakeStreamsShareWhatTheFractionAllows) {
  QUARRY_NEEDS_GPUS(1);
  in_child([] {
    allow_tensors(64_MiB);
    const std::array streams{raw_stream(), raw_stream(), raw_stream()};
    for (const RawStream& stream : streams) torch_give(torch_take(48_MiB, stream), stream);
    EXPECT_LE(Context::for_device(0).allocator()->stats().peak_reserved_bytes, 64_MiB);
  });
}

}  // namespace
}  // namespace quarry::test
