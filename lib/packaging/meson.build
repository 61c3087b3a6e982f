# What lets other build systems find an installed Quarry.

# The flags are spelled out, in the forms that both g++ and nvcc take. The run path lets a program
# start wherever Quarry and CUDA are installed.
import('pkgconfig').generate(
  name: 'quarry',
  description: 'Memory for CUDA programs',
  variables: {'cudaincludedir': cuda_includedirs[0], 'cudalibdir': cuda_libdir},
  extra_cflags: ['-I${cudaincludedir}', '-I${cudaincludedir}/cccl'],
  libraries: [
    '-L${libdir}',
    '-lquarry',
    '-L${cudalibdir}',
    '-lcudart',
    '-Xlinker',
    '-rpath=${libdir}:${cudalibdir}',
  ],
  libraries_private: '-lpthread',
)

cmake_dir = get_option('prefix') / get_option('libdir') / 'cmake' / 'quarry'
foreach name : ['quarry-config.cmake', 'quarry-config-version.cmake']
  configure_file(
    input: f'@name@.in',
    output: name,
    format: 'cmake@',
    configuration: {
      'VERSION': meson.project_version(),
      'ABI_VERSION': abi_version,
      'INCLUDEDIR': fs.relative_to(get_option('prefix') / get_option('includedir'), cmake_dir),
      'CUDA_INCLUDEDIRS': ';'.join(cuda_includedirs),
      'CUDA_LIBDIR': cuda_libdir,
    },
    install_dir: cmake_dir,
  )
endforeach
