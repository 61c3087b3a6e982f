#include "process/job.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <csignal>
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
  bool is_interactive_shell = false;
  std::string name;  ///< The ID, with a suffix that differs when the ID is used again.
};

/// Empty if the process has ended.
std::optional<ProcessInfo> look_up(pid_t id) {
  // See proc(5): "id (program) state parent ...". Field 22 is the start time, and field 33 the
  // signals that are ignored.
  const std::string line = contents_of("/proc/" + std::to_string(id) + "/stat");
  const std::size_t close = line.rfind(')');
  if (close == std::string::npos) return std::nullopt;
  std::array<std::string, 34> fields;
  std::istringstream rest(line.substr(close + 1));
  for (std::size_t number = 3; number < fields.size(); ++number) rest >> fields.at(number);
  if (!rest || fields[3] == "Z") return std::nullopt;
  const std::string start = contents_of("/proc/sys/kernel/random/boot_id") + fields[22];
  const auto suffix = static_cast<std::uint32_t>(std::hash<std::string>()(start));
  // An interactive shell ignores Ctrl-Z, which is for its commands.
  const bool is_interactive_shell = line.substr(0, close).ends_with("sh") &&
                                    (std::stoull(fields[33]) >> (SIGTSTP - 1U) & 1U) != 0;
  return ProcessInfo{id, std::stoi(fields[4]), is_interactive_shell,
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
  if (parent.is_interactive_shell) return false;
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

bool has_same_starter(std::string_view job) {
  const std::string own_job = this_job();
  const std::string_view starter = job.substr(job.find('/') + 1);
  if (starter != own_job.substr(own_job.find('/') + 1)) return false;
  pid_t id = 0;
  std::from_chars(starter.begin(), starter.end(), id);
  const std::optional<ProcessInfo> process = look_up(id);
  return process && !process->is_interactive_shell;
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
