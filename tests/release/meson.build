add_languages('c', native: false)

test(
  'release traces',
  find_program('sha256sum'),
  args: ['--check', '--strict', '--quiet', 'SHA256SUMS'],
  workdir: meson.current_source_dir() / 'traces',
  suite: 'release',
)

release_env = pytest_env
release_env.unset('QUARRY_ALLOCATOR')
release_env.unset('QUARRY_LOG')

test(
  'release api',
  executable(
    'quarry-tests-release',
    'api_test.cpp',
    'buffers_test.cpp',
    'c_api.c',
    'compat_test.cpp',
    'interop_test.cu',
    'strategy.cpp',
    'values_test.cpp',
    dependencies: [quarry_dep, gtest_dep, dependency('gtest_main', include_type: 'system')],
    link_language: 'cpp',
    override_options: {'optimization': '0'},
  ),
  env: release_env,
  suite: 'release',
  protocol: 'gtest',
  timeout: 300,
)

release_scripts = []
release_programs = [quarry_lib]
if is_variable('python_package_parent')
  release_scripts += 'package'
  release_env.prepend('PYTHONPATH', python_package_parent)
endif
if is_variable('command_program')
  release_plugin = shared_module(
    'release-strategy',
    'strategy.cpp',
    dependencies: quarry_dep,
    override_options: {'optimization': '0'},
  )
  release_scripts += 'command'
  release_programs += [command_program, release_plugin]
  release_env.set('QUARRY_COMMAND', command_program.full_path())
  release_env.set('QUARRY_PLUGIN', release_plugin.full_path())
endif
foreach name : release_scripts
  test(
    f'release-@name@',
    python,
    args: [pytest, f'--junitxml=release-@name@.xml', files(f'@name@_test.py')],
    env: release_env,
    depends: release_programs,
    suite: 'release',
    timeout: 300,
  )
endforeach
