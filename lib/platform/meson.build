lib_sources += files(
  'capture.cpp',
  'device.cpp',
  'device_wait.cpp',
  'driver.cpp',
  'epoch.cpp',
  'error.cpp',
  'event.cpp',
  'fence.cpp',
  'gpu_pages.cpp',
  'host_pages.cpp',
  'stream.cpp',
  'stream_state.cpp',
)
