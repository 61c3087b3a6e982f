// A user's program in C. It prints "45 caught".

#include <cuda_runtime_api.h>
#include <stdio.h>

#include <quarry/quarry.h>

int main(void) {
  int version = 0;  // A call of its own shows which copy of the runtime the program has.
  if (cudaRuntimeGetVersion(&version) != cudaSuccess) return 1;
  void* block = NULL;
  quarry_stats stats;
  if (quarry_allocate(QUARRY_HOST, 45, NULL, &block) != QUARRY_SUCCESS) return 1;
  if (quarry_get_stats(QUARRY_HOST, &stats) != QUARRY_SUCCESS) return 1;
  printf("%d", (int)stats.live_bytes);
  if (quarry_set_allocator(QUARRY_HOST, "puddle") == QUARRY_INVALID_ARGUMENT) puts(" caught");
  return quarry_free(block, NULL);
}
