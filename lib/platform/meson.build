lib_sources += files(
  'capture.cpp',
  'device.cpp',
  'driver.cpp',
  'epoch.cpp',
  'error.cpp',
  'event.cpp',
  'fence.cpp',
  'pages.cpp',
  'stream.cpp',
  'stream_state.cpp',
)
