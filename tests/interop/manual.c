// The C example of docs/python.md.

#include <stdio.h>

#include <quarry/quarry.h>

// NOLINTNEXTLINE(misc-use-internal-linkage): c_api_test.cpp calls it.
int c_example(int device, cudaStream_t stream, quarry_stats* seen) {
  void* block = NULL;
  if (quarry_allocate(device, 1 << 20, stream, &block) != QUARRY_SUCCESS) {
    fprintf(stderr, "%s\n", quarry_last_error());
    return 1;
  }
  quarry_stats stats;
  quarry_get_stats(device, &stats);
  quarry_free(block, stream);
  quarry_trim(device);

  *seen = stats;
  return 0;
}
