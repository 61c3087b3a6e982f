#include <algorithm>
#include <iterator>
#include <sstream>
#include <utility>

#include "simulator/model.hpp"

namespace quarry::sim {
namespace {

bool is_open_to(const Mapping& mapping, const Gpu& gpu, bool writes) {
  const Gpu& owner = mapping.storage->memory.gpu();
  switch (mapping.origin) {
    case Mapping::Origin::malloc:
      return &owner == &gpu || owner.open_to.test(gpu.ordinal);
    case Mapping::Origin::memory_pool:
      return mapping.pool->open_to.test(gpu.ordinal);
    case Mapping::Origin::virtual_memory:
      return mapping.open_to.test(gpu.ordinal) ||
             (!writes && mapping.readable_by.test(gpu.ordinal));
    case Mapping::Origin::pinned:
    case Mapping::Origin::managed:
      return true;
  }
  return false;
}

}  // namespace

std::string describe(CUdeviceptr address, std::size_t size) {
  std::ostringstream text;
  text << size << " bytes at 0x" << std::hex << address;
  return text.str();
}

Contents View::load() const {
  Contents contents(size);
  for (std::size_t done = 0; const Part& part : parts) {
    if (const std::uint8_t* host = part.storage->on_host.get()) {
      Bytes bytes(host + part.offset, host + part.offset + part.size);
      contents.assign(done, {part.size, std::move(bytes)}, 0, part.size);
    } else {
      contents.assign(done, part.storage->contents, part.offset, part.size);
    }
    done += part.size;
  }
  return contents;
}

void View::store(const Contents& contents) const {
  for (std::size_t done = 0; const Part& part : parts) {
    if (std::uint8_t* host = part.storage->on_host.get()) {
      Contents piece(part.size);
      piece.assign(0, contents, done, part.size);
      piece.read(host + part.offset);
    } else {
      part.storage->contents.assign(part.offset, contents, done, part.size);
    }
    done += part.size;
  }
}

const Mapping* mapping_of(CUdeviceptr address) {
  const auto after = machine().mappings.upper_bound(address);
  if (after == machine().mappings.begin()) return nullptr;
  const auto& [start, mapping] = *std::prev(after);
  return address - start < mapping.size() ? &mapping : nullptr;
}

std::optional<View> resolve(const Access& access, const Gpu& gpu) {
  const auto& mappings = machine().mappings;
  View view;
  while (view.size < access.size) {
    const CUdeviceptr address = access.address + view.size;
    const auto after = mappings.upper_bound(address);
    if (after == mappings.begin() ||
        address - std::prev(after)->first >= std::prev(after)->second.size()) {
      report("access to unmapped memory, within " + describe(access.address, access.size));
      return std::nullopt;
    }
    const auto& [base, mapping] = *std::prev(after);
    if (!is_open_to(mapping, access.by_copy_engine ? mapping.storage->memory.gpu() : gpu,
                    access.writes)) {
      report("device " + std::to_string(gpu.ordinal) + " has no access to " +
             describe(access.address, access.size));
      return std::nullopt;
    }
    const std::size_t offset = address - base;
    const std::size_t size = std::min(access.size - view.size, mapping.size() - offset);
    view.parts.push_back({mapping.storage, base, offset, size});
    view.size += size;
  }
  return view;
}

// Uses are kept with the storage, so a race shows even through two mappings of one chunk.
void record_use(const View& view, bool writes, WorkId work_id, const Clock& clock) {
  for (const View::Part& part : view.parts) {
    const Storage::Use use{work_id, part.mapping, part.offset, part.offset + part.size, writes};
    std::erase_if(part.storage->uses, [&](const Storage::Use& old) {
      if (machine().schedule.done(old.work_id)) return true;
      if (old.end <= use.begin || use.end <= old.begin || !(old.writes || use.writes)) return false;
      if (!clock.includes(old.work_id)) {
        report("race: stream " + std::to_string(work_id.stream) +
               (writes ? " writes " : " reads ") + describe(use.mapping + use.begin, part.size) +
               " with no order after the pending " + (old.writes ? "write of " : "read of ") +
               describe(old.mapping + old.begin, old.end - old.begin) + " by stream " +
               std::to_string(old.work_id.stream));
        return true;
      }
      // A use that this write covers can be dropped: whatever races with it races with the write.
      return writes && old.mapping == use.mapping && use.begin <= old.begin && old.end <= use.end;
    });
    part.storage->uses.push_back(use);
  }
}

void remove_mapping(CUdeviceptr address) {
  const auto removed = machine().mappings.extract(address);
  for (const Storage::Use& use : removed.mapped().storage->uses) {
    if (use.mapping == address && !machine().schedule.done(use.work_id)) {
      report("memory was taken away under pending work of stream " +
             std::to_string(use.work_id.stream) + " on " +
             describe(address + use.begin, use.end - use.begin));
      return;
    }
  }
}

}  // namespace quarry::sim
