configure_file(
  input: 'sitecustomize.py',
  output: 'sitecustomize.py',
  copy: true,
  install_dir: python_package_dir / '_startup',
  install_tag: 'python-runtime',
)
