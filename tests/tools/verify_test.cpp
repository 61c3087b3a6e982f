#include "command/replay/verify.hpp"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <quarry/context.hpp>

#include "harness/each_device.hpp"

namespace quarry::tools {
namespace {

using ::testing::HasSubstr;

/// Hands out the given offsets into its memory in turn, whether or not they are free.
class Scripted final : public InlinedTarget<Scripted> {
 public:
  Scripted(Device device, std::vector<std::size_t> offsets) : offsets_(std::move(offsets)) {
    const Context context = Context::create(device);
    memory_ = context.allocate<std::byte>(std::size_t{8} << 20);
    context.synchronize();
  }

  void* allocate(std::size_t /*bytes*/, std::size_t /*stream*/) override {
    return memory_.data() + offsets_.at(next_++);
  }

  void deallocate(void* /*pointer*/, std::size_t /*bytes*/, std::size_t /*stream*/) override {}

 private:
  Buffer<std::byte> memory_;
  std::vector<std::size_t> offsets_;
  std::size_t next_ = 0;
};

class Verifying : public test::OnEachDevice {
 protected:
  /// The verdict on two blocks that are live at once: one at the start of the memory, and one at
  /// `second_offset`.
  static std::string verdict(std::size_t first_bytes, std::size_t second_offset,
                             std::size_t second_bytes) try {
    TraceBuilder builder;
    builder.allocate(first_bytes, 0);
    builder.free(builder.allocate(second_bytes, 0), 0);
    Scripted target(device(), {0, second_offset});
    verify(std::move(builder).finish(), target, created_streams(device(), 1));
    return "sound";
  } catch (const VerifyError& error) {
    return error.what();
  }
};
QUARRY_RUN_ON_EACH_DEVICE(Verifying);

TEST_P(Verifying, AcceptsBlocksThatOnlyTouch) { EXPECT_EQ(verdict(1024, 1024, 77), "sound"); }

TEST_P(Verifying, FindsASmallBlockInsideALargeOne) {
  EXPECT_THAT(verdict(7'000'000, 256 * 12'345, 8),
              HasSubstr("block of 7000000 bytes from event 1 was overwritten"));
}

TEST_P(Verifying, FindsAnOverlapOfOneByte) {
  EXPECT_THAT(verdict(1025, 1024, 512), HasSubstr("block of 1025 bytes from event 1 was over"));
}

TEST_P(Verifying, FindsABlockThatIsHandedOutTwice) {
  EXPECT_THAT(verdict(512, 0, 512), HasSubstr("event 2 has the address of a live block"));
}

TEST_P(Verifying, FindsAMisalignedBlock) {
  EXPECT_THAT(verdict(8, 128, 8), HasSubstr("event 2 is not aligned"));
}

}  // namespace
}  // namespace quarry::tools
