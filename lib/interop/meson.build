lib_sources += files('c_api.cpp', 'libtorch.cpp', 'memory_kind.cpp', 'pytorch.cpp', 'roster.cpp')
