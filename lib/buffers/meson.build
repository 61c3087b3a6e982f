lib_sources += files(
  'checks.cpp',
  'copy_engine.cpp',
  'crew.cpp',
  'ownership.cpp',
  'staging.cpp',
  'transfer.cpp',
)
