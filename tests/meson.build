gtest_dep = dependency('gtest', include_type: 'system')
gtest_main_dep = dependency('gtest_main', include_type: 'system')
gmock_dep = dependency('gmock', include_type: 'system')
test_dep = declare_dependency(
  compile_args: '-DQUARRY_SOURCE_DIR="@0@"'.format(meson.project_source_root()),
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
subdir('served')
subdir('packaging')
subdir('manual')
subdir('release')
if get_option('benchmarks').enabled()
  subdir('model')
endif

sources = {
  'both': tests_on_both,
  'real': tests_on_real,
  'simulated': tests_on_simulator,
  'simulator': simulator_sources,
}
if joins_tests
  foreach name, all_files : sources
    joinable = []
    separate = []
    foreach file : all_files
      if fs.name(file).endswith('.cpp') and '\n#define' not in fs.read(file)
        joinable += file
      else
        separate += file
      endif
    endforeach
    outputs = []
    foreach part : range(0, joinable.length(), files_per_joined_file)
      outputs += f'joined-@name@-@part@.cpp'
    endforeach
    joined = custom_target(input: joinable, output: outputs, command: join_command)
    sources += {name: [separate, joined]}
  endforeach
endif

# Tests compile several times faster unoptimised. The library that they call is built as it ships.
test_settings = {
  'cpp_pch': precompile and not joins_tests ? 'pch/testing.hpp' : [],
  'override_options': {'optimization': '0'},
}
compiled_once = static_library(
  'tests-on-both',
  sources['both'],
  dependencies: test_dep,
  kwargs: test_settings,
)
# The simulated tests spend much of their time in it, so it is optimised.
simulator_lib = static_library(
  'simulator',
  sources['simulator'],
  dependencies: test_dep,
  cpp_pch: precompile and not joins_tests ? '../lib/pch/standard.hpp' : [],
  override_options: {'optimization': '1'},
)

test_programs = {}
foreach name, runtime : {'real': [], 'simulated': simulator_lib}
  test_programs += {
    name: executable(
      f'quarry-tests-@name@',
      sources[name],
      dependencies: test_dep,
      link_whole: [compiled_once, test_libraries, runtime],
      link_language: 'cpp',
      # A test stands in for UCX.
      link_args: name == 'simulated' ? '-Wl,--export-dynamic-symbol=ucm_vm_munmap' : [],
      kwargs: test_settings,
    ),
  }
endforeach

# Meson would have malloc write all of each block, and some of them are gigabytes long.
gtest_env = {'MALLOC_PERTURB_': '0'}

# Tests on a real GPU fill it, so nothing else runs meanwhile. Cores would stand idle while such a
# test waited for its turn, so it comes last.
test(
  'real',
  test_programs['real'],
  protocol: 'gtest',
  timeout: 600,
  env: gtest_env,
  is_parallel: false,
  priority: -1,
)

shards = 16
foreach shard : range(shards)
  test(
    f'simulated-@shard@',
    test_programs['simulated'],
    protocol: 'gtest',
    timeout: 600,
    env: gtest_env + {'GTEST_TOTAL_SHARDS': f'@shards@', 'GTEST_SHARD_INDEX': f'@shard@'},
    suite: 'simulated',
  )
endforeach

# The suites that the hooks' knowledge of captures and resets could break, as under `quarry run`.
test(
  'simulated-hooked',
  test_programs['simulated'],
  args: '--gtest_filter=*RandomPrograms*:*Stress*pool*',
  protocol: 'gtest',
  timeout: 600,
  env: gtest_env + {'QUARRY_SIMULATE_PRELOAD': '1'},
  suite: 'simulated',
)
