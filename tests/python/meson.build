if is_variable('python_package_parent')
  foreach name : ['python', 'pytorch', 'cupy']
    test(
      name,
      python,
      args: [tap_runner, files(f'@name@_test.py')],
      env: {'PYTHONPATH': python_package_parent, 'MALLOC_PERTURB_': '0'},
      depends: quarry_lib,
      protocol: 'tap',
      timeout: 300,
    )
  endforeach
endif
