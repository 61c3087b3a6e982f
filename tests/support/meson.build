tests_on_both += files('main.cpp')
