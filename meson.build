project(
  'quarry',
  'cpp',
  'cuda',
  version: '0.1.0',
  meson_version: '>=1.7',
  default_options: [
    'buildtype=release',
    'b_ndebug=if-release',
    'cpp_std=c++20',
    'cuda_std=c++20',
    'default_library=both',
    'warning_level=2',
  ],
)

fs = import('fs')

# The runtime is linked dynamically, so that a program and Quarry share one copy of it.
cudart_dep = dependency(
  'cuda',
  version: '>=13.0',
  modules: ['cudart'],
  static: false,
  include_type: 'system',
)

# Meson's CUDA dependency leaves out CCCL, which nvcc finds by itself and g++ does not.
cuda_root = fs.parent(fs.parent(find_program('nvcc', '/usr/local/cuda/bin/nvcc').full_path()))
cuda_includedirs = [cuda_root / 'include', cuda_root / 'include' / 'cccl']
cuda_libdir = cuda_root / (fs.is_dir(cuda_root / 'lib64') ? 'lib64' : 'lib')
# A flag, since include_directories() refuses a toolkit that lies inside the checkout.
cccl_dep = declare_dependency(compile_args: '-I' + cuda_includedirs[1]).as_system()
cuda_dep = declare_dependency(
  dependencies: [cudart_dep, cccl_dep],
  link_args: '-Wl,-rpath,' + cuda_libdir,  # The loader may not know the toolkit's folder.
)

# Machine code for each architecture, and PTX of the last for GPUs that come later.
cuda_archs = get_option('gpu_arch') == 'common' ? ['75', '80', '90', '100', '120'] : [get_option('gpu_arch')]
foreach arch : cuda_archs
  add_project_arguments(f'-gencode=arch=compute_@arch@,code=sm_@arch@', language: 'cuda')
endforeach
add_project_arguments(
  '-gencode=arch=compute_@0@,code=compute_@0@'.format(cuda_archs[-1]),
  language: 'cuda',
)

# Precompiled headers halve a cold build, but would keep ccache from serving a warm one.
precompile = not meson.get_compiler('cpp').cmd_array()[0].endswith('ccache')

subdir('include')
subdir('lib')

top_level = not meson.is_subproject()
if get_option('tools').disable_auto_if(not top_level).allowed()
  subdir('tools')
  if get_option('default_library') != 'static'
    subdir('lib/python/quarry')
  endif
endif
if get_option('tests').disable_auto_if(not top_level).allowed()
  subdir('tests')
endif
