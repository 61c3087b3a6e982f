tests_on_both += files(
  'capture_test.cpp',
  'check_test.cpp',
  'contract_test.cpp',
  'holders_test.cpp',
  'host_function_test.cpp',
  'ordering_test.cpp',
  'out_of_memory_test.cpp',
  'per_thread_stream_test.cpp',
  'process_test.cpp',
  'spec_test.cpp',
  'stress_test.cpp',
  'stress_worker.cpp',
  'texture_alignment_test.cpp',
  'threads_test.cpp',
  'trace_test.cpp',
  'two_devices_test.cpp',
)
tests_on_simulator += files('failure_test.cpp', 'missing_wait_test.cpp')
