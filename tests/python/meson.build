if is_variable('python_package_parent')
  python_package_env = pytest_env
  python_package_env.prepend('PYTHONPATH', python_package_parent)
  foreach name : ['python', 'frameworks', 'pytorch', 'cupy']
    test(
      name,
      python,
      args: [pytest, f'--junitxml=@name@.xml', files(f'@name@_test.py')],
      env: python_package_env,
      depends: quarry_lib,
      timeout: 300,
    )
  endforeach
endif
