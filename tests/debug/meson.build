tests_on_both += files('check_test.cpp', 'trace_test.cpp')
