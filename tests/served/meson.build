tests_on_simulator += files(
  'default_pool_test.cpp',
  'earlier_frees_test.cpp',
  'idle_memory_test.cpp',
  'ipc_test.cpp',
  'ordered_cuda_free_test.cpp',
  'pending_frees_test.cpp',
  'plain_blocks_test.cpp',
  'shortage_test.cpp',
  'stream_ordered_test.cpp',
)

if is_variable('python_package_parent')
  # The same program with each kind of runtime. Neither has anything of Quarry in it.
  every_call = static_library('every-call', 'every_call.cu')
  every_call_programs = []
  foreach name, runtime : {'static': static_cudart_dep, 'shared': cuda_dep}
    every_call_programs += executable(
      f'every-call-@name@',
      objects: every_call.extract_all_objects(recursive: false),
      dependencies: [runtime, dependency('threads')],
      link_language: 'cpp',
    )
  endforeach

  served_env = pytest_env
  served_env.prepend('PYTHONPATH', python_package_parent)
  served_env.set('QUARRY_EVERY_CALL', meson.current_build_dir() / 'every-call')
  foreach name, is_parallel : {'hooks': true, 'served': false}
    test(
      name,
      python,
      args: [pytest, f'--junitxml=@name@.xml', files(f'@name@_test.py')],
      env: served_env,
      depends: [quarry_lib, preload_lib, every_call_programs],
      timeout: 600,
      is_parallel: is_parallel,
      priority: is_parallel ? 0 : -1,
    )
  endforeach
endif
