lib_sources += files('buckets.cpp', 'compat.cpp')
