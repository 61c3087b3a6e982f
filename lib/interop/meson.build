lib_sources += files('c_api.cpp', 'libtorch.cpp',  'pytorch.cpp', 'frameworks.cpp')
