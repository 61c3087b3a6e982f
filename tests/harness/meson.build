tests_on_both += files(
  'child.cpp',
  'conformance.cpp',
  'cuda.cpp',
  'host_heap.cpp',
  'main.cpp',
  'subjects.cpp',
  'work.cpp',
)
tests_on_real += files('platform_real.cu')
tests_on_simulator += files('platform_simulated.cpp', 'threaded_tests.cpp')
