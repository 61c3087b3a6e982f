simulator_sources = files(
  'accesses.cpp',
  'address_space.cpp',
  'arrays.cpp',
  'call.cpp',
  'capture.cpp',
  'contents.cpp',
  'devices.cpp',
  'driver_api.cpp',
  'events.cpp',
  'graphs.cpp',
  'isolation.cpp',
  'memory.cpp',
  'memory_pools.cpp',
  'pitched_copies.cpp',
  'pointers.cpp',
  'runtime_api.cpp',
  'schedule.cpp',
  'simulator.cpp',
  'streams.cpp',
  'virtual_memory.cpp',
  'work.cpp',
)

tests_on_simulator += files('violations_test.cpp')
tests_on_both += files('capture_rules_test.cpp', 'rules_test.cpp')
