# Placement makes no CUDA call, so the tests also build it on its own.
placement_sources = files('free_set.cpp', 'heap.cpp', 'node_store.cpp', 'page_map.cpp', 'stitches.cpp')
lib_sources += placement_sources + files('pool.cpp', 'shard.cpp', 'shards.cpp', 'supply.cpp')
