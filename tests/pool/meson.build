tests_on_both += files('pool_test.cpp')
tests_on_simulator += placement_sources + files(
  'arenas_test.cpp',
  'cliffs_test.cpp',
  'demand_test.cpp',
  'free_set_test.cpp',
  'heap_test.cpp',
  'policy_test.cpp',
  'remapping_test.cpp',
  'scenario.cpp',
  'search_test.cpp',
)
