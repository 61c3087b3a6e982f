lib_sources += files(
  'checks.cpp',
  'copy_engine.cpp',
  'copy_threads.cpp',
  'ownership.cpp',
  'raw.cpp',
  'staging.cpp',
  'transfer.cpp',
)
