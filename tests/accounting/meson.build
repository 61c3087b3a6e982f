tests_on_both += files('holders_test.cpp')
