tests_on_both += files('context_test.cpp', 'swap_test.cpp')
