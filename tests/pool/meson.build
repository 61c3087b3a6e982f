# The library hides its internals, so these tests bring their own copy of the ones they examine.
test_dep = declare_dependency(dependencies: test_dep, include_directories: private_includes)

tests_on_both += files('pool_test.cpp')
tests_on_real += files('sanitizer_test.cpp')
tests_on_simulator += pool_sources + lock_sources + files(
  'biased_lock_test.cpp',
  'free_set_test.cpp',
  'heap_test.cpp',
  'policy_test.cpp',
  'stitches_test.cpp',
)
