lock_sources = files('biased_lock.cpp', 'thread_slot.cpp')
lib_sources += lock_sources + files(
  'capture.cpp',
  'device.cpp',
  'driver.cpp',
  'epoch.cpp',
  'error.cpp',
  'event.cpp',
  'fence.cpp',
  'log.cpp',
  'managed.cpp',
  'pages.cpp',
  'stream.cpp',
  'timeline.cpp',
)
