add_languages('c', native: false)
tests_on_both += files('adaptors_test.cu', 'c_api_test.cpp', 'cccl_concepts.cpp', 'manual.c')

cpp = meson.get_compiler('cpp')
optional_libraries = []
foreach name, header : {'cublas': 'cublas_v2.h', 'nccl': 'nccl.h'}
  found = cpp.find_library(name, dirs: cuda_libdir, required: false)
  if found.found() and cpp.has_header(header, dependencies: cuda_dep)
    optional_libraries += declare_dependency(
      dependencies: found,
      compile_args: '-DQUARRY_HAS_' + name.to_upper(),
    )
  endif
endforeach
test(
  'libraries',
  executable(
    'quarry-tests-libraries',
    'libraries_test.cpp',
    dependencies: [dependency('gtest_main', include_type: 'system'), test_dep, optional_libraries],
  ),
  protocol: 'gtest',
  timeout: 120,
)
