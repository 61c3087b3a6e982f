project('googletest', 'cpp', version: '1.12.1', default_options: ['warning_level=0', 'werror=false'])

headers = declare_dependency(
  include_directories: include_directories(
    'googletest/include',
    'googlemock/include',
    is_system: true,
  ),
  dependencies: dependency('threads'),
)

needed = [headers]
foreach name, source : {
  'gtest': 'googletest/src/gtest-all.cc',
  'gmock': 'googlemock/src/gmock-all.cc',
  'gtest_main': 'googletest/src/gtest_main.cc',
}
  library = static_library(
    name,
    source,
    include_directories: ['googletest', 'googlemock'],
    dependencies: headers,
  )
  needed = [declare_dependency(link_with: library, dependencies: needed)]
  meson.override_dependency(name, needed[0])
endforeach
