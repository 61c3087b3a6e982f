# Placement makes no CUDA call, so the tests also build it on its own.
placement_sources = files(
  'placement/address_map.cpp',
  'placement/free_set.cpp',
  'placement/heap.cpp',
  'placement/holes.cpp',
  'placement/node_store.cpp',
)
lib_sources += placement_sources + files(
  'aliases.cpp',
  'arena.cpp',
  'digest.cu',
  'growth.cpp',
  'handover.cpp',
  'host_copies.cpp',
  'host_copy.cpp',
  'invariants.cpp',
  'page_table.cpp',
  'pending_frees.cpp',
  'pool.cpp',
  'queued_copies.cpp',
  'residence.cpp',
  'resizer.cpp',
  'search.cpp',
  'spill.cpp',
  'stream_cache.cpp',
  'stream_caches.cpp',
  'trim.cpp',
)
