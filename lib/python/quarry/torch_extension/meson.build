# These are shipped as sources, and compiled for each PyTorch when it is first used.
foreach file : [
  'allocator.cpp',
  'backward_label.hpp',
  'counting_allocator.hpp',
  'forwarding_allocator.hpp',
  'history.hpp',
  'reporting_allocator.hpp',
  'routing_allocator.hpp',
  'segments.hpp',
  'sharing_allocator.hpp',
  'statistics.hpp',
]
  configure_file(
    input: file,
    output: file,
    copy: true,
    install_dir: python_package_dir / 'torch_extension',
    install_tag: 'python-runtime',
  )
endforeach

# With a PyTorch at hand it is also compiled here, so that its warnings and lint are seen.
if get_option('torch_dir') != ''
  torch_macros = run_command(
    find_program('python3'), '-B', '-c',
    'import pathlib, sys, quarry._torch_extension as it; print(*it.macros(pathlib.Path(sys.argv[1])))',
    get_option('torch_dir'),
    env: {'PYTHONPATH': python_package_parent},
    check: true,
  ).stdout().split()
  static_library(
    'quarry-torch-extension',
    'allocator.cpp',
    cpp_args: torch_macros + ['-isystem' + get_option('torch_dir') / 'include', '-Wno-missing-field-initializers'],
    dependencies: quarry_dep,
    override_options: {'optimization': '0'},
  )
endif
