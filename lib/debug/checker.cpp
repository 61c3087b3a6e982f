#include "debug/checker.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "debug/debug_options.hpp"
#include "platform/capture.hpp"
#include "platform/fence.hpp"
#include "process/exit_status.hpp"
#include "support/format.hpp"
#include "support/log.hpp"

namespace quarry::detail {
namespace {

constexpr unsigned char guard_value = 0xA7;
constexpr std::size_t frees_remembered = std::size_t{1} << 16U;

void set_bytes(const Epoch& epoch, void* pointer, unsigned char value, std::size_t bytes,
               CUstream stream) {
  if (epoch.is_host()) {
    std::memset(pointer, value, bytes);
    return;
  }
  const ContextGuard guard(epoch);
  check(driver.cuMemsetD8Async(address_of(pointer), value, bytes, stream), "marking a block");
}

/// The guard before the block, and the one after it.
std::array<std::byte*, 2> guards_of(const CheckedBlock& block) {
  auto* start = static_cast<std::byte*>(block.pointer);
  return {start - Checker::guard_bytes, start + block.bytes};
}

bool is_intact(const Epoch& epoch, const std::byte* guard, CUstream stream) {
  std::array<unsigned char, Checker::guard_bytes> copy{};
  if (epoch.is_host()) {
    std::memcpy(copy.data(), guard, copy.size());
  } else {
    const ContextGuard context(epoch);
    const RelaxedCapture relaxed(epoch);
    check(driver.cuMemcpyAsync(address_of(copy.data()), address_of(guard), copy.size(), stream),
          "reading a block's guard");
    wait_for_stream(epoch, stream);
  }
  return std::ranges::all_of(copy, [](unsigned char value) { return value == guard_value; });
}

}  // namespace

void poison(const Epoch& epoch, const CheckedBlock& block, CUstream stream) {
  set_bytes(epoch, block.pointer, 0xFF, block.bytes, stream);
}

void Checker::set_handler(Allocator::MisuseHandler handler) {
  const std::scoped_lock lock(mutex_);
  handler_.swap(handler);
}

void Checker::guard(const CheckedBlock& block, CUstream stream) {
  const DebugOptions* wrapper = StrategyScope::current();
  wrapper != nullptr && wrapper->checker ? wrapped_.add(block.pointer)
                                         : void(wrapped_.remove(block.pointer));
  for (std::byte* guard : guards_of(block)) {
    set_bytes(epoch_, guard, guard_value, guard_bytes, stream);
  }
}

void Checker::inspect(const CheckedBlock& block, CUstream stream) const {
  const auto [before, after] = guards_of(block);
  for (const auto& [guard, what] : {std::pair(before, "overrun: a write before the start of"),
                                    std::pair(after, "overrun: a write past the end of")}) {
    if (is_intact(epoch_, guard, stream)) continue;
    report(Misuse::Kind::overrun, block, what);
  }
}

void Checker::note_free(const CheckedBlock& block, std::size_t named_bytes) {
  if (named_bytes != block.bytes) {
    report(Misuse::Kind::wrong_size, block,
           fmt::format("wrong size: a free of {} bytes for", named_bytes));
  }
  wrapped_.remove(block.pointer);
  const std::scoped_lock lock(mutex_);
  if (freed_.size() == frees_remembered) freed_earlier_ = std::exchange(freed_, {});
  freed_[block.pointer] = block;
}

void Checker::reject_free(void* pointer, std::size_t named_bytes) const {
  std::optional<CheckedBlock> freed;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto* generation : {&freed_earlier_, &freed_}) {
      if (generation->contains(pointer)) freed = generation->at(pointer);
    }
  }
  if (freed) {
    report(Misuse::Kind::double_free, *freed, "double free of");
  } else {
    report(Misuse::Kind::foreign_pointer, {pointer, named_bytes},
           "foreign pointer: this allocator never handed out");
  }
}

void Checker::report_leaks(std::vector<CheckedBlock> live) const {
  if (made_after_forks_ != fork_count) return;  // The parent's blocks are for the parent to free.
  std::ranges::sort(live, std::greater(), &CheckedBlock::bytes);
  for (const CheckedBlock& block : live) {
    if (!wrapped_.contains(block.pointer)) report(Misuse::Kind::leak, block, "leak of");
  }
}

void Checker::report(Misuse::Kind kind, const CheckedBlock& block, std::string_view what) const {
  const auto& [pointer, bytes, label] = block;
  std::string message = fmt::format("{} the block of {} bytes at {}", what, bytes, pointer);
  if (label != nullptr) message += fmt::format(", labelled \"{}\"", *label);

  std::unique_lock lock(mutex_);
  const Allocator::MisuseHandler handler = handler_;
  lock.unlock();
  if (!handler) {
    log(Level::error, message);
    return fail_at_exit();
  }
  handler({kind, pointer, bytes, label != nullptr ? *label : "", message});
}

}  // namespace quarry::detail
