tests_on_both += files(
  'capture_test.cpp',
  'contract_test.cpp',
  'framework_rule_test.cpp',
  'host_function_test.cpp',
  'ordering_test.cpp',
  'other_contexts_test.cpp',
  'out_of_memory_test.cpp',
  'per_thread_stream_test.cpp',
  'random_program.cpp',
  'random_program_test.cpp',
  'stress_buffer.cpp',
  'stress_test.cpp',
  'stress_worker.cpp',
  'texture_alignment_test.cpp',
  'threads_test.cpp',
  'two_devices_test.cpp',
)
tests_on_simulator += files('failure_test.cpp', 'missing_wait_test.cpp', 'shortage_test.cpp')
