lib_sources += files(
  'async.cpp',
  'builtin.cpp',
  'caching/caching.cpp',
  'direct.cpp',
  'make_allocator.cpp',
  'managed.cpp',
  'pinned.cpp',
  'sanitized.cpp',
  'slab_pool.cpp',
)
subdir('pool')
