tests_on_both += files('environment_test.cpp', 'process_test.cpp', 'spec_test.cpp')
