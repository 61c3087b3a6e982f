#include "debug/checker.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <sstream>
#include <utility>

#include "debug/debug_options.hpp"
#include "platform/capture.hpp"
#include "platform/fence.hpp"
#include "process/exit_status.hpp"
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
std::array<std::byte*, 2> guards_of(const BlockRecord& record) {
  auto* block = static_cast<std::byte*>(record.pointer);
  return {block - Checker::guard_bytes, block + record.bytes};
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

void poison(const Epoch& epoch, const BlockRecord& record, CUstream stream) {
  set_bytes(epoch, record.pointer, 0xFF, record.bytes, stream);
}

void Checker::set_handler(Allocator::MisuseHandler handler) {
  const std::scoped_lock lock(mutex_);
  handler_.swap(handler);
}

void Checker::guard(const BlockRecord& record, CUstream stream) {
  const DebugOptions* wrapper = StrategyScope::current();
  wrapper != nullptr && wrapper->checker ? wrapped_.add(record.pointer)
                                         : void(wrapped_.remove(record.pointer));
  for (std::byte* guard : guards_of(record)) {
    set_bytes(epoch_, guard, guard_value, guard_bytes, stream);
  }
}

void Checker::inspect(const BlockRecord& record, CUstream stream) const {
  const auto [before, after] = guards_of(record);
  for (const auto& [guard, what] : {std::pair(before, "overrun: a write before the start of"),
                                    std::pair(after, "overrun: a write past the end of")}) {
    if (is_intact(epoch_, guard, stream)) continue;
    report(Misuse::Kind::overrun, record.pointer, record.bytes, record.label, what);
  }
}

void Checker::note_free(const BlockRecord& record, std::size_t named_bytes) {
  if (named_bytes != record.bytes) {
    report(Misuse::Kind::wrong_size, record.pointer, record.bytes, record.label,
           "wrong size: a free of " + std::to_string(named_bytes) + " bytes for");
  }
  wrapped_.remove(record.pointer);
  const std::scoped_lock lock(mutex_);
  if (freed_.size() == frees_remembered) freed_earlier_ = std::exchange(freed_, {});
  freed_[record.pointer] = {record.bytes, record.label};
}

void Checker::reject_free(const void* pointer, std::size_t named_bytes) const {
  std::optional<Freed> freed;
  {
    const std::scoped_lock lock(mutex_);
    for (const auto* generation : {&freed_earlier_, &freed_}) {
      if (generation->contains(pointer)) freed = generation->at(pointer);
    }
  }
  if (freed) {
    report(Misuse::Kind::double_free, pointer, freed->bytes, freed->label, "double free of");
  } else {
    report(Misuse::Kind::foreign_pointer, pointer, named_bytes, nullptr,
           "foreign pointer: this allocator never handed out");
  }
}

void Checker::report_leaks(const BlockTable& blocks) const {
  if (made_after_forks_ != fork_count) return;  // The parent's blocks are for the parent to free.
  std::vector<BlockRecord> leaks = blocks.records();
  // Python does not free all its objects at exit, and PyTorch keeps its workspaces for good.
  std::erase_if(leaks, [&](const BlockRecord& each) {
    return each.is_frameworks || wrapped_.contains(each.pointer);
  });
  std::ranges::sort(leaks, std::greater(), &BlockRecord::bytes);
  for (const BlockRecord& record : leaks) {
    report(Misuse::Kind::leak, record.pointer, record.bytes, record.label, "leak of");
  }
}

void Checker::report(Misuse::Kind kind, const void* pointer, std::size_t bytes,
                     const LabelText& label, const std::string& what) const {
  std::ostringstream message;
  message << what << " the block of " << bytes << " bytes at " << pointer;
  if (label != nullptr) message << ", labelled \"" << *label << '"';

  std::unique_lock lock(mutex_);
  const Allocator::MisuseHandler handler = handler_;
  lock.unlock();
  if (!handler) {
    log(Level::error, message.view());
    return fail_at_exit();
  }
  handler({kind, pointer, bytes, label != nullptr ? *label : "", message.str()});
}

}  // namespace quarry::detail
