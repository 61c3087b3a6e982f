lib_sources += files(
  'label.cpp',
  'label_counter.cpp',
  'live_counter.cpp',
)
