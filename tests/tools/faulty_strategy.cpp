// A user's strategy, as `quarry replay --load` takes it. Its blocks overlap.

#include <array>
#include <cstddef>
#include <memory>

#include <quarry/strategy.hpp>

namespace {

class Overlapping final : public quarry::Allocator {
 public:
  explicit Overlapping(quarry::Device device) : Allocator(device) {}

 private:
  void* do_allocate(std::size_t /*bytes*/, quarry::StreamRef /*stream*/) override {
    return &memory_.at(quarry::default_alignment * (blocks_++ % 8));
  }

  void do_deallocate(void* /*pointer*/, std::size_t /*bytes*/,
                     quarry::StreamRef /*stream*/) noexcept override {}

  alignas(quarry::default_alignment) std::array<std::byte, 65536> memory_{};
  std::size_t blocks_ = 0;
};

[[maybe_unused]] const bool registered = [] {
  quarry::register_strategy(
      {.name = "overlapping", .make = [](quarry::Device device, const quarry::Spec& /*spec*/) {
         return std::make_shared<Overlapping>(device);
       }});
  return true;
}();

}  // namespace
