# Every C and C++ example in the manual must stand, give or take white space, in a test.
tested = ''
foreach file : [
  'allocators/manual_test.cpp',
  'buffers/manual_test.cu',
  'interop/adaptors_test.cu',
  'interop/libraries_test.cpp',
  'interop/manual.c',
]
  tested += ''.join(fs.read('..' / file).split())
endforeach

foreach page : ['allocators', 'buffers', 'debugging', 'interop', 'python', 'streams']
  foreach passage : fs.read(f'../../docs/@page@.md').split('```')
    foreach opening, length : {'c\n': 1, 'cpp\n': 3}
      if passage.startswith(opening)
        example = passage.substring(length)
        assert(''.join(example.split()) in tested, f'No test has this example of @page@.md:@example@')
      endif
    endforeach
  endforeach
endforeach
