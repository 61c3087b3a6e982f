gtest_dep = dependency('gtest', include_type: 'system')
gmock_dep = dependency('gmock', include_type: 'system')
test_dep = declare_dependency(
  include_directories: include_directories('.'),
  dependencies: [quarry_dep, gtest_dep, gmock_dep],
)

# Each folder adds its files to these lists. One program runs on the real CUDA runtime, where tests
# that need a GPU skip without one; the other runs on the simulated runtime.
tests_on_both = []
tests_on_real = []
tests_on_simulator = []
test_libraries = []  # For both programs: tests that need flags of their own.

subdir('support')
subdir('simulator')
subdir('backend')
subdir('pool')
subdir('allocators')
subdir('context')
subdir('buffers')
subdir('factories')
subdir('compat')
subdir('tools')
subdir('interop')
subdir('packaging')

compiled_once = static_library('tests-on-both', tests_on_both, dependencies: test_dep)
foreach name, sources : {'real': tests_on_real, 'simulated': tests_on_simulator}
  program = executable(
    f'quarry-tests-@name@',
    sources,
    dependencies: test_dep,
    link_whole: [compiled_once, test_libraries],
    link_language: 'cpp',
  )
  # Meson would have malloc write all of each block, and some of them are gigabytes long.
  test(name, program, protocol: 'gtest', timeout: 600, env: {'MALLOC_PERTURB_': '0'})
endforeach
