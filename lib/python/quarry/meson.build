# The package is also copied into the build folder, so that it can be tried without installing it.
# Each copy is told where the rest of Quarry is, by paths that still hold when the tree is moved.
python_package_parent = fs.parent(meson.current_build_dir())

foreach file : [
  '../../process/variables.inc',
  '__init__.py',
  '__main__.py',
  '_abi.py',
  '_allocators.py',
  '_cupy.py',
  '_errors.py',
  '_fallback.py',
  '_frames.py',
  '_hooks.py',
  '_jax.py',
  '_labels.py',
  '_lines.py',
  '_numba.py',
  '_paths.py',
  '_sleep.py',
  '_summary.py',
  '_torch.py',
  '_torch_extension.py',
  '_torch_sharing.py',
  '_variables.py',
  'py.typed',
]
  configure_file(input: file, output: fs.name(file), copy: true, install_dir: python_package_dir, install_tag: 'python-runtime')
endforeach
subdir('_startup')

paths = {'VERSION': meson.project_version(), 'ABI_VERSION': abi_version, 'CUDA_INCLUDEDIR': cuda_includedirs[0]}
configure_file(
  input: 'paths.json.in',
  output: 'paths.json',
  configuration: paths + {
    'LIBDIR': '../..',
    'BINDIR': '../../../tools',
    'INCLUDEDIR': fs.relative_to(meson.project_source_root() / 'include', meson.current_build_dir()),
  },
)
foreach name, folder : install_dirs
  paths += {name.to_upper(): fs.relative_to(get_option('prefix') / folder, get_option('prefix') / python_package_dir)}
endforeach
install_data(
  configure_file(input: 'paths.json.in', output: 'installed-paths.json', configuration: paths),
  rename: 'paths.json',
  install_dir: python_package_dir,
)

# This imports the package, and so comes last.
subdir('torch_extension')
