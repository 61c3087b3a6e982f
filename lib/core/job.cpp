#include "core/job.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <functional>
#include <optional>
#include <sstream>

namespace quarry::detail {
namespace {

/// A forked child inherits this, and so belongs to its parent's job.
const pid_t process_that_loaded_quarry = getpid();

/// Empty if the file cannot be read.
std::string contents_of(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

struct ProcessInfo {
  pid_t id = 0;
  pid_t parent = 0;
  pid_t group = 0;
  std::string program;
  std::string name;  ///< The ID, with a suffix that differs when the ID is used again.
};

/// Empty if the process has ended.
std::optional<ProcessInfo> look_up(pid_t id) {
  // See proc(5): "id (program) state parent group ...", and the start time is field 22.
  const std::string line = contents_of("/proc/" + std::to_string(id) + "/stat");
  const std::size_t open = line.find('(');
  const std::size_t close = line.rfind(')');
  if (open == std::string::npos || close == std::string::npos) return std::nullopt;
  std::array<std::string, 23> fields;
  std::istringstream rest(line.substr(close + 1));
  for (std::size_t number = 3; number < fields.size(); ++number) rest >> fields.at(number);
  if (!rest || fields[3] == "Z") return std::nullopt;
  const std::string start = contents_of("/proc/sys/kernel/random/boot_id") + fields[22];
  const auto suffix = static_cast<std::uint32_t>(std::hash<std::string>()(start));
  return ProcessInfo{id, std::stoi(fields[4]), std::stoi(fields[5]),
                     line.substr(open + 1, close - open - 1),
                     std::to_string(id) + '-' + std::to_string(suffix)};
}

/// The value that a variable had when the process started; empty if it had none.
std::string variable_of(const ProcessInfo& process, const std::string& name) {
  const std::string all = '\0' + contents_of("/proc/" + std::to_string(process.id) + "/environ");
  const std::size_t at = all.find('\0' + name + '=');
  if (at == std::string::npos) return "";
  const std::size_t start = at + name.size() + 2;
  return all.substr(start, all.find('\0', start) - start);
}

bool are_one_job(const ProcessInfo& parent, const ProcessInfo& child) {
  // An interactive shell gives each command a process group of its own.
  if (parent.program.ends_with("sh") && parent.group != child.group) return false;
  const std::string spec = variable_of(child, "QUARRY_ALLOCATOR");
  if (!spec.empty() && spec == variable_of(parent, "QUARRY_ALLOCATOR")) return true;
  // torchrun, Open MPI, MPICH and srun give one of these to each rank.
  constexpr std::array ranks{"LOCAL_RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_STEP_ID"};
  return std::ranges::any_of(ranks, [&](auto name) { return !variable_of(child, name).empty(); });
}

}  // namespace

// The names of the root and of its parent, as "root/parent".
std::string this_job() {
  std::optional<ProcessInfo> root = look_up(process_that_loaded_quarry);
  if (!root) root = look_up(getpid());
  if (!root) return "unknown";
  std::optional<ProcessInfo> parent = look_up(root->parent);
  while (parent && are_one_job(*parent, *root)) {
    root = parent;
    parent = look_up(root->parent);
  }
  return root->name + '/' + (parent ? parent->name : "");
}

bool is_earlier_run(std::string_view job) {
  const std::size_t slash = job.find('/');
  if (slash == std::string_view::npos) return true;
  const std::string own_job = this_job();
  if (own_job.substr(0, own_job.find('/')) == job.substr(slash + 1)) return false;
  pid_t root_id = 0;
  std::from_chars(job.begin(), job.end(), root_id);
  const std::optional<ProcessInfo> root = look_up(root_id);
  return !root || root->name != job.substr(0, slash);
}

}  // namespace quarry::detail
