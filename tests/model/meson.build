# It defines the few functions of the CUDA runtime that the library starts from, and exports them.
model_program = executable(
  'quarry-model',
  '../../tools/benchmark/workloads.cpp',
  'fake_gpu.cpp',
  'main.cpp',
  include_directories: include_directories('..'),
  dependencies: [replay_dep, cli11_dep],
  link_language: 'cpp',
  export_dynamic: true,
  override_options: {'optimization': '1'},
)
