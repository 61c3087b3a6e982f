# These build Quarry twice more, as its users do, which takes minutes.
test(
  'packaging',
  python,
  args: [tap_runner, files('packaging_test.py')],
  env: {
    'MALLOC_PERTURB_': '0',  # It slows the compiler down.
    'QUARRY_SOURCE': meson.project_source_root(),
    'QUARRY_GPU_ARCH': cuda_archs[0],
    'QUARRY_VERSION': meson.project_version(),
  },
  suite: 'packaging',
  protocol: 'tap',
  is_parallel: false,
  timeout: 1800,
)
