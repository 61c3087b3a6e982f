lib_sources += files('context.cpp', 'seed_sequence.cpp')
