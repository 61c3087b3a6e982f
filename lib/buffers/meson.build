lib_sources += files(
  'checks.cpp',
  'copy_engine.cpp',
  'crew.cpp',
  'ownership.cpp',
  'raw.cpp',
  'staging.cpp',
  'transfer.cpp',
)
