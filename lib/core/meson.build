lib_sources += files(
  'allocator.cpp',
  'census.cpp',
  'checker.cpp',
  'graph_holds.cpp',
  'label.cpp',
  'ledger.cpp',
  'meter.cpp',
  'recovery.cpp',
  'release.cpp',
  'spec.cpp',
  'supervisor.cpp',
  'tracer.cpp',
)
