gtest_dep = dependency('gtest', include_type: 'system')
gtest_main_dep = dependency('gtest_main', include_type: 'system')
gmock_dep = dependency('gmock', include_type: 'system')
test_dep = declare_dependency(
  include_directories: [include_directories('.'), private_includes],
  dependencies: [quarry_dep, gtest_dep, gmock_dep],
)

# Each folder adds its files to these lists. One program runs on the real CUDA runtime, where tests
# that need a GPU skip without one; the other runs on the simulated runtime.
tests_on_both = []
tests_on_real = []
tests_on_simulator = []
test_libraries = []  # For both programs: tests that need flags of their own.

# Python tests run under pytest, in the Python that runs Meson. tools/test puts pytest into .deps/ if
# that Python has none. With --junitxml=NAME.xml, where NAME is the test's, each case is counted.
python = import('python').find_installation()
pytest = ['-B', '-m', 'pytest']
pytest_env = environment({'QUARRY_SOURCE': meson.project_source_root()})
pytest_env.set('PYTEST_DISABLE_PLUGIN_AUTOLOAD', '1')
pytest_env.set('MALLOC_PERTURB_', '0')  # Otherwise Meson has malloc write all of every block.
pytest_env.append('PYTHONPATH', meson.project_source_root() / '.deps/pytest')

subdir('harness')
subdir('simulator')
subdir('support')
subdir('platform')
subdir('process')
subdir('accounting')
subdir('debug')
subdir('requests')
subdir('pool')
subdir('strategies')
subdir('context')
subdir('buffers')
subdir('factories')
subdir('compat')
subdir('tools')
subdir('interop')
subdir('python')
subdir('packaging')
subdir('manual')
subdir('release')

# Tests compile several times faster unoptimised. The library that they call is built as it ships.
test_settings = {
  'cpp_pch': precompile ? 'pch/testing.hpp' : [],
  'override_options': {'optimization': '0'},
}

compiled_once = static_library(
  'tests-on-both',
  tests_on_both,
  dependencies: test_dep,
  kwargs: test_settings,
)
foreach name, sources : {'real': tests_on_real, 'simulated': tests_on_simulator}
  program = executable(
    f'quarry-tests-@name@',
    sources,
    dependencies: test_dep,
    link_whole: [compiled_once, test_libraries],
    link_language: 'cpp',
    kwargs: test_settings,
  )
  # Meson would have malloc write all of each block, and some of them are gigabytes long.
  # Tests on a real GPU fill it, so nothing else runs meanwhile.
  test(
    name,
    program,
    protocol: 'gtest',
    timeout: 600,
    env: {'MALLOC_PERTURB_': '0'},
    is_parallel: name != 'real',
  )
endforeach
