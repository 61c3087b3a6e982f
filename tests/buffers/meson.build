tests_on_real += files('buffer_test.cpp')
