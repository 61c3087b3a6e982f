lib_sources += files(
  'ascending.cu',
  'checks.cu',
  'fill.cu',
  'normal.cu',
  'random.cu',
  'sorted_random.cu',
)
