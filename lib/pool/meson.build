# Placement makes no CUDA call, so the tests also build it on its own.
placement_sources = files(
  'placement/address_map.cpp',
  'placement/free_set.cpp',
  'placement/heap.cpp',
  'placement/node_store.cpp',
)
lib_sources += placement_sources + files(
  'aliases.cpp',
  'block_growth.cpp',
  'chunk_mover.cpp',
  'growth.cpp',
  'handover.cpp',
  'invariants.cpp',
  'mapper.cpp',
  'pool.cpp',
  'stream_caches.cpp',
)
