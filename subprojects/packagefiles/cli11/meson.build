project('CLI11', version: '2.1.2')

meson.override_dependency(
  'CLI11',
  declare_dependency(include_directories: include_directories('include', is_system: true)),
)
