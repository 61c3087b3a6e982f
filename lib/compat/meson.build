lib_sources += files('compat.cpp')
