lib_sources += files('c_api.cpp', 'frameworks.cpp', 'libtorch.cpp', 'python.cpp', 'pytorch.cpp')
