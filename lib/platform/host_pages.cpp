#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

#include "platform/pages.hpp"
#include "support/arithmetic.hpp"

namespace quarry::detail {
namespace {

/// A multiple of the page size of every processor that CUDA runs on.
constexpr std::size_t page = 64 * kib;

void* pointer(Pages::Address address) { return reinterpret_cast<void*>(address); }

/// Moves whole pages by changing page tables, and leaves `from` mapped but empty.
bool remap(Pages::Address to, Pages::Address from, std::size_t bytes) noexcept {
  constexpr int keep_source_mapped = 4;  // MREMAP_DONTUNMAP, of Linux 5.7 and glibc 2.32.
  // In two steps, because a call that names its target unmaps that even when it fails.
  void* moved = mremap(pointer(from), bytes, bytes, MREMAP_MAYMOVE | keep_source_mapped, nullptr);
  if (moved == MAP_FAILED) return false;
  if (mremap(moved, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, pointer(to)) == MAP_FAILED) {
    std::memcpy(pointer(to), moved, bytes);
    munmap(moved, bytes);
  }
  return true;
}

/// The kernel supplies a page when it is first touched, so a chunk is only a permission to touch.
class HostPages final : public Pages {
 public:
  [[nodiscard]] std::size_t granularity() const override { return page; }

  std::optional<Address> reserve_addresses(std::size_t bytes) override {
    void* start =
        mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) return std::nullopt;
    return reinterpret_cast<Address>(start);
  }

  void free_addresses(Address start, std::size_t bytes) noexcept override {
    munmap(pointer(start), bytes);
  }

  std::optional<Chunk> create(std::size_t /*bytes*/, Exportable /*exportable*/) override {
    return 0;
  }
  void release(Chunk /*chunk*/) noexcept override {}
  bool map(Address /*start*/, std::size_t /*bytes*/, Chunk /*chunk*/) override { return true; }

  void unmap(Address start, std::size_t bytes) noexcept override {
    vacate(start, bytes);
    mprotect(pointer(start), bytes, PROT_NONE);
  }

  void vacate(Address start, std::size_t bytes) noexcept override {
    madvise(pointer(start), bytes, MADV_DONTNEED);
  }

  bool open_to(Device /*user*/, Address start, std::size_t bytes) override {
    return mprotect(pointer(start), bytes, PROT_READ | PROT_WRITE) == 0;
  }

  void move_contents(Address to, Address from, std::size_t bytes, std::size_t /*same_bytes*/,
                     cudaStream_t /*stream*/) override {
    const Address first = round_up(from, page);
    const Address end = (from + bytes) / page * page;
    if (first >= end) {
      std::memcpy(pointer(to), pointer(from), bytes);
      return;
    }
    std::memcpy(pointer(to), pointer(from), first - from);
    move_pages(to + (first - from), first, end - first);
    std::memcpy(pointer(to + (end - from)), pointer(end), from + bytes - end);
  }

 private:
  // One call cannot span two of the kernel's mappings, so a range that fails is tried in halves.
  void move_pages(Address to, Address from, std::size_t bytes) noexcept {
    const bool is_aligned = to % static_cast<std::size_t>(getpagesize()) == 0;
    if (is_aligned && remap(to, from, bytes)) return;
    if (bytes == page) {
      std::memcpy(pointer(to), pointer(from), bytes);
      return vacate(from, bytes);
    }
    const std::size_t half = round_up(bytes / 2, page);
    move_pages(to, from, half);
    move_pages(to + half, from + half, bytes - half);
  }
};

}  // namespace

std::unique_ptr<Pages> Pages::of_host() { return std::make_unique<HostPages>(); }

}  // namespace quarry::detail
