lib_sources += files(
  'checks.cpp',
  'copy_engine.cpp',
  'copy_threads.cpp',
  'ownership.cpp',
  'raw.cpp',
  'sharing/opener.cpp',
  'sharing/owner.cpp',
  'sharing/socket.cpp',
  'snapshots.cpp',
  'staging.cpp',
  'transfer.cpp',
)
