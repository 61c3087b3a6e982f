lib_sources += files('context.cpp')
