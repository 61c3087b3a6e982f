# These are shipped as sources, and compiled for each PyTorch when it is first used.
foreach file : [
  'allocator.cpp',
  'blocks.hpp',
  'device_state.hpp',
  'forwarding_allocator.hpp',
  'history.hpp',
  'native_deleters.hpp',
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
  static_library(
    'quarry-torch-extension',
    'allocator.cpp',
    cpp_args: ['-isystem' + get_option('torch_dir') / 'include', '-Wno-missing-field-initializers'],
    dependencies: quarry_dep,
    override_options: {'optimization': '0'},
  )
endif
