tests_on_real += files(
  'generate_test.cu',
  'in_place_test.cpp',
  'random_test.cpp',
  'ranks_test.cpp',
  'sorted_random_test.cpp',
  'stream_order_test.cpp',
  'values_test.cpp',
)
tests_on_simulator += files('launch_test.cpp')
