lib_sources += files(
  'checker.cpp',
  'trace_file.cpp',
  'trace_row.cpp',
  'tracer.cpp',
)
