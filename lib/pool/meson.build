# The pool's bookkeeping makes no CUDA call, so the tests also build it on its own.
pool_sources = files('free_set.cpp', 'heap.cpp', 'node_store.cpp', 'page_map.cpp', 'stitches.cpp')
lib_sources += pool_sources
