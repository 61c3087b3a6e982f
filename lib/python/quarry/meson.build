# The package is also copied into the build folder, so that it can be tried without installing it.
# Each copy is told where its library is, by a path that still holds when the whole tree is moved.
python_package_parent = fs.parent(meson.current_build_dir())
python_package_dir = import('python').find_installation(pure: true).get_install_dir() / 'quarry'
shared_library_name = 'libquarry.so.' + meson.project_version()

foreach file : ['__init__.py', '_abi.py', '_allocators.py', '_cupy.py', '_errors.py', '_torch.py', 'py.typed']
  configure_file(input: file, output: file, copy: true, install_dir: python_package_dir)
endforeach

configure_file(
  input: 'library-path.in',
  output: 'library-path',
  configuration: {'FOLDER': '../..', 'NAME': shared_library_name},
)
install_data(
  configure_file(
    input: 'library-path.in',
    output: 'installed-library-path',
    configuration: {
      'FOLDER': fs.relative_to(
        get_option('prefix') / get_option('libdir'),
        get_option('prefix') / python_package_dir,
      ),
      'NAME': shared_library_name,
    },
  ),
  rename: 'library-path',
  install_dir: python_package_dir,
)
