#include "support/host_room.hpp"

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <optional>

#include "support/arithmetic.hpp"

namespace quarry::detail {
namespace {

/// The number after the word `key` in a file, or with no key the one that it starts with.
std::optional<std::size_t> number_in(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

/// What one version of control groups calls things.
struct GroupFiles {
  const char* mount;
  const char* limit;
  const char* usage;
  const char* prefix;  ///< Of the keys in memory.stat that count a group with those inside it.
};

/// The least room in a group and those around it. The kernel gives up cached files first.
std::size_t room_in_group(const std::string& root, const GroupFiles& files, std::string group) {
  const std::string folder = root + files.mount + group + '/';
  std::size_t room = SIZE_MAX;
  if (const auto limit = number_in(folder + files.limit)) {
    std::size_t used = number_in(folder + files.usage).value_or(0);
    for (const std::string key : {"active_file", "inactive_file"}) {
      used -= std::min(used, number_in(folder + "memory.stat", files.prefix + key).value_or(0));
    }
    room = excess_of(*limit, used);
  }
  const std::size_t slash = group.rfind('/');
  if (slash == std::string::npos) return room;
  group.resize(slash);
  return std::min(room, room_in_group(root, files, group));
}

}  // namespace

std::size_t host_room(const std::string& root) {
  constexpr GroupFiles first{"/sys/fs/cgroup/memory", "memory.limit_in_bytes",
                             "memory.usage_in_bytes", "total_"};
  constexpr GroupFiles second{"/sys/fs/cgroup", "memory.max", "memory.current", ""};
  const auto available = number_in(root + "/proc/meminfo", "MemAvailable:");
  std::size_t room = available ? *available * kib : SIZE_MAX;
  std::ifstream groups(root + "/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool is_second = line.starts_with("0::");
    if (!is_second && line.find(":memory:") == std::string::npos) continue;
    const std::string group = line.substr(line.find(':', line.find(':') + 1) + 1);
    room = std::min(room, room_in_group(root, is_second ? second : first, group));
  }
  return room;
}

}  // namespace quarry::detail
