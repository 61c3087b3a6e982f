packaging_env = pytest_env
packaging_env.set('QUARRY_BUILD_ROOT', meson.project_build_root())
packaging_env.set('QUARRY_PREFIX', get_option('prefix'))
packaging_env.set('QUARRY_GPU_ARCH', cuda_archs[0])
packaging_env.set('QUARRY_VERSION', meson.project_version())

# The first two build the library once more, which takes minutes. So they start first.
foreach name, priority : {'sources': 1, 'wheel': 1, 'linking': 0, 'headers': 0}
  test(
    name,
    python,
    args: [pytest, f'--junitxml=@name@.xml', files(f'@name@_test.py')],
    env: packaging_env,
    suite: 'packaging',
    priority: priority,
    timeout: 1800,
  )
endforeach
