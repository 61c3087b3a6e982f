public_includes = include_directories('.')

install_subdir('quarry', install_dir: install_dirs['includedir'])
