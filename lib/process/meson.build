lib_sources += files(
  'exit_status.cpp',
  'job.cpp',
  'other_libraries.cpp',
  'registry.cpp',
  'spec.cpp',
)
