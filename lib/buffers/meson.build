lib_sources += files('transfer.cpp')
