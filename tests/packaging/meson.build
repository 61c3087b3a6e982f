# These build the library once more, as a subproject, which takes minutes. So they start first.
test(
  'packaging',
  python,
  args: [tap_runner, files('packaging_test.py')],
  env: {
    'MALLOC_PERTURB_': '0',  # It slows the compiler down.
    'QUARRY_SOURCE': meson.project_source_root(),
    'QUARRY_BUILD_ROOT': meson.project_build_root(),
    'QUARRY_PREFIX': get_option('prefix'),
    'QUARRY_GPU_ARCH': cuda_archs[0],
    'QUARRY_VERSION': meson.project_version(),
  },
  suite: 'packaging',
  protocol: 'tap',
  priority: 1,
  timeout: 1800,
)
