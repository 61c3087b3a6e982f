# spdlog is compiled in from its headers with hidden symbols, so users need none of it.
spdlog_dep = dependency('spdlog', include_type: 'system').partial_dependency(
  compile_args: true,
  includes: true,
)
threads_dep = dependency('threads')
private_includes = include_directories('.')

lib_sources = []
subdir('backend')
subdir('pool')
subdir('allocators')
subdir('context')
subdir('factories')

quarry_lib = library(
  'quarry',
  lib_sources,
  include_directories: [public_includes, private_includes],
  dependencies: [cuda_dep, spdlog_dep, threads_dep],
  gnu_symbol_visibility: 'inlineshidden',
  link_language: 'cpp',
  version: meson.project_version(),
  install: true,
)

quarry_dep = declare_dependency(
  link_with: quarry_lib,
  include_directories: public_includes,
  dependencies: [cuda_dep, threads_dep],
)
meson.override_dependency('quarry', quarry_dep)
