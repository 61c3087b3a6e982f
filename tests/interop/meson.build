add_languages('c', native: false)
tests_on_both += files('c_api_test.cpp', 'cccl_concepts.cpp', 'manual.c')
# It starts no thread, and takes as long to compile as a dozen other tests.
if 'thread' not in get_option('b_sanitize')
  tests_on_both += files('adaptors_test.cu')
endif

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
    dependencies: [gtest_main_dep, test_dep, optional_libraries],
  ),
  protocol: 'gtest',
  timeout: 120,
)

if get_option('torch_dir') != '' and cpp.has_header('dlpack/dlpack.h')
  test_libraries += static_library(
    'tests-dlpack',
    'dlpack_versioned_test.cpp',
    cpp_args: '-isystem' + get_option('torch_dir') / 'include',
    dependencies: test_dep,
    override_options: {'optimization': '0'},
  )
endif

if is_variable('rmm_dep')
  test(
    'rmm',
    executable(
      'quarry-tests-rmm',
      'rmm_test.cpp',
      include_directories: [public_includes, include_directories('..')],
      link_with: quarry_lib,
      dependencies: [rmm_dep, cudart_dep, gtest_dep, gtest_main_dep],
      override_options: {'b_asneeded': false, 'optimization': '0'},
    ),
    protocol: 'gtest',
  )
endif
