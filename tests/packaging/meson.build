packaging_env = pytest_env
packaging_env.set('QUARRY_BUILD_ROOT', meson.project_build_root())
packaging_env.set('QUARRY_PREFIX', get_option('prefix'))
packaging_env.set('QUARRY_GPU_ARCH', cuda_archs[0])
packaging_env.set('QUARRY_VERSION', meson.project_version())

# These build the library once more, as a subproject, which takes minutes. So they start first.
test(
  'packaging',
  python,
  args: [pytest, '--junitxml=packaging.xml', files('packaging_test.py')],
  env: packaging_env,
  suite: 'packaging',
  priority: 1,
  timeout: 1800,
)
