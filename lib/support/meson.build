lock_sources = files('biased_lock.cpp', 'mutex.cpp', 'thread_fence.cpp', 'thread_slot.cpp')
lib_sources += lock_sources + files('held_locks.cpp', 'log.cpp')
