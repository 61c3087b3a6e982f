if is_variable('python_package_parent')
  python_package_env = pytest_env
  python_package_env.prepend('PYTHONPATH', python_package_parent)
  python_package_env.set('QUARRY_TORCH_DIRS', get_option('torch_dir'), get_option('other_torch_dirs'))
  # These would delay each other's held kernels, or watch the GPU's free memory.
  run_alone = ['stream_parity', 'exit', 'promises', 'sleep']
  foreach name : ['python', 'frameworks', 'launcher', 'ucx', 'ipc', 'jobs', 'torch_extension', 'pytorch', 'torch_parity', 'sent_tensors', 'cupy', 'numba', 'jax'] + run_alone
    test(
      name,
      python,
      args: [pytest, f'--junitxml=@name@.xml', files(f'@name@_test.py')],
      env: python_package_env,
      depends: [quarry_lib, preload_lib],
      timeout: 600,
      is_parallel: name not in run_alone,
      priority: name in run_alone ? -1 : 0,
    )
  endforeach
endif
