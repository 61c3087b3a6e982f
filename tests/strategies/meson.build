tests_on_both += files('budget_test.cpp', 'default_allocator_test.cpp', 'host_memory_test.cpp', 'make_allocator_test.cpp', 'waiting_test.cpp')
tests_on_real += files('sanitized_test.cpp')
tests_on_simulator += files('call_counts_test.cpp', 'limited_devices_test.cpp', 'unlocked_waits_test.cpp')
