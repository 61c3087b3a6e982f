lib_sources += files(
  'allocator.cpp',
  'allocator_core.cpp',
  'batched_frees.cpp',
  'block_table.cpp',
  'deferred_frees.cpp',
  'held_blocks.cpp',
  'kept_blocks.cpp',
  'out_of_memory_message.cpp',
  'recorded_blocks.cpp',
  'recovery.cpp',
  'request_path.cpp',
  'strategy_calls.cpp',
)
