public_includes = include_directories('.')

install_subdir('quarry', install_dir: get_option('includedir'))
