tests_on_both += files('copy_test.cpp', 'raw_test.cpp', 'staging_test.cpp')
tests_on_real += files('buffer_test.cpp', 'host_visible_test.cpp', 'manual_test.cu', 'view_test.cpp')
tests_on_simulator += files('staging_calls_test.cpp')

tested_examples = ''.join(fs.read('manual_test.cu').split())
foreach passage : fs.read('../../docs/buffers.md').split('```')
  if passage.startswith('cpp\n')
    assert(
      ''.join(passage.substring(3).split()) in tested_examples,
      'manual_test.cu lacks this example of docs/buffers.md:' + passage.substring(3),
    )
  endif
endforeach
