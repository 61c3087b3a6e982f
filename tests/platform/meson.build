tests_on_both += files('device_test.cpp', 'event_test.cpp', 'stream_test.cpp')
tests_on_simulator += files('driver_test.cpp')
tests_on_simulator += files('unpromised_test.cpp')
