#include <iostream>

#include <quarry/device.hpp>
#include <quarry/error.hpp>
#include <quarry/spec.hpp>
#include <quarry/strategy.hpp>

#include "command/commands.hpp"
#include "command/common/device_name.hpp"
#include "command/common/table.hpp"
#include "command/replay/replay.hpp"

namespace quarry::tools {
namespace {

std::vector<std::string> describe(Device device) {
  const DeviceProperties properties = device.properties();
  std::string name = properties.name;
  if (!device.is_host()) {
    name += ", sm_" + std::to_string((properties.compute_major * 10) + properties.compute_minor);
  }
  std::string supported;
  for (const std::string& strategy : comparable_strategies(device)) supported += strategy + ' ';
  const MemoryInfo memory = device.memory();
  return {"  " + device_name(device), name,
          format_size(memory.free_bytes) + " free of " + format_size(memory.total_bytes),
          supported};
}

void print_devices() {
  Table table;
  for (const Device gpu : Device::gpus()) {
    try {
      table.push_back(describe(gpu));
    } catch (const Error& error) {  // One GPU may be full, or another process's alone.
      table.push_back({"  " + device_name(gpu), error.what()});
    }
  }
  table.push_back(describe(Device::host()));
  std::cout << "Devices\n";
  print_table(std::cout, table, 4);
  try {
    static_cast<void>(Device::current());
  } catch (const Error& error) {
    std::cout << "  No GPU: " << error.what() << '\n';
  }
}

void print_strategies() {
  Table table;
  for (const Strategy& strategy : strategies()) {
    table.push_back({"  " + strategy.name, strategy.summary});
    for (const Option& option : strategy.options) {
      table.push_back({"    " + option.name, option.help});
    }
  }
  table.push_back({"  any strategy"});
  for (const Option& option : common_options()) {
    table.push_back({"    " + option.name, option.help});
  }
  std::cout << "\nStrategies and their options, written name[:key=value,...]\n";
  print_table(std::cout, table, 2);
}

}  // namespace

void run_info() {
  print_devices();
  print_strategies();
}

}  // namespace quarry::tools
