lib_sources += files(
  'exit_status.cpp',
  'job.cpp',
  'registry.cpp',
  'spec.cpp',
)
