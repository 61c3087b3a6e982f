#include "debug/trace_gzip.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <new>

#include <quarry/error.hpp>

#include "debug/trace_writes.hpp"
#include "support/arithmetic.hpp"
#include "support/lazy.hpp"

namespace quarry::detail {
namespace {

/// It is loaded for the first compressed trace, so no program has to link it.
struct Zlib {
  static const Zlib& get() {
    static constinit Lazy<Zlib> zlib;
    return zlib.get();
  }

  template <class Function>
  Function* find(const char* name) const {
    if (library == nullptr) throw InvalidArgument("a trace in gzip needs zlib's libz.so.1");
    return reinterpret_cast<Function*>(dlsym(library, name));
  }

  using Size = unsigned long;
  using Compress = int(char* target, Size* room, const char* source, Size bytes, int level);
  using Checksum = Size(Size earlier, const char* source, unsigned bytes);

  void* library = dlopen("libz.so.1", RTLD_NOW);
  Size (*bound)(Size) = find<Size(Size)>("compressBound");
  Compress* compress = find<Compress>("compress2");
  Checksum* crc32 = find<Checksum>("crc32");
};

std::string gzip_member(std::string_view text, int level) {
  const Zlib& zlib = Zlib::get();
  Zlib::Size size = zlib.bound(text.size());
  std::string packed(size, '\0');
  if (zlib.compress(packed.data(), &size, text.data(), text.size(), level) != 0) {
    throw std::bad_alloc();
  }
  // zlib puts 2 bytes before the data and 4 after it. gzip has others (RFC 1952).
  std::string member("\x1F\x8B\x08\0\0\0\0\0\0\x03", 10);
  member.append(packed, 2, size - 6);
  for (const Zlib::Size field : {zlib.crc32(0, text.data(), text.size()), text.size()}) {
    for (unsigned shift = 0; shift < 32; shift += 8) member += static_cast<char>(field >> shift);
  }
  return member;
}

bool write_batch(int file, std::string_view rows) {
  constexpr int fastest = 1;
  return rows.empty() || write_all(file, gzip_member(rows, fastest));
}

}  // namespace

GzipBatches::GzipBatches() { Zlib::get(); }

std::string GzipBatches::uncompressed(std::string_view text) { return gzip_member(text, 0); }

// A killed program loses its batch. So that is a small share of a short trace, and spans a second
// at most.
bool GzipBatches::append(int file, std::string_view rows) {
  rows_ += rows;
  const bool is_due = rows_.size() > std::min(taken_bytes_ / 8, mib) ||
                      std::chrono::steady_clock::now() - last_taken_ > std::chrono::seconds(1);
  if (!is_due) return true;
  constexpr std::size_t worth_a_thread = 64 * kib;
  return rows_.size() < worth_a_thread ? flush(file) : start_writing(file);
}

bool GzipBatches::flush(int file) { return take_batch() && write_batch(file, taken_rows_); }

void GzipBatches::leave_to_parent() noexcept { abandon(is_written_); }

bool GzipBatches::start_writing(int file) {
  if (!take_batch()) return false;
  is_written_ = in_background([this, file] { return write_batch(file, taken_rows_); });
  return true;
}

// Returns whether the batch before was written.
bool GzipBatches::take_batch() {
  if (is_written_.valid() && !is_written_.get()) return false;
  taken_bytes_ += rows_.size();
  last_taken_ = std::chrono::steady_clock::now();
  taken_rows_.swap(rows_);
  rows_.clear();
  return true;
}

}  // namespace quarry::detail
