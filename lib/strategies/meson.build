lib_sources += files(
  'async.cpp',
  'budget.cpp',
  'builtin.cpp',
  'caching/caching.cpp',
  'default_allocator.cpp',
  'direct.cpp',
  'make_allocator.cpp',
  'managed.cpp',
  'pinned.cpp',
  'sanitized.cpp',
  'slab_pool.cpp',
  'spec_checks.cpp',
)
subdir('pool')
