#include <stddef.h>
#include <string.h>

#include <quarry/quarry.h>

_Static_assert(QUARRY_CURRENT_GPU == -1 && QUARRY_HOST == -2, "devices");
_Static_assert(QUARRY_SUCCESS == 0 && QUARRY_ERROR == 1 && QUARRY_INVALID_ARGUMENT == 2 &&
                   QUARRY_OUT_OF_MEMORY == 3 && QUARRY_UNSUPPORTED == 4 &&
                   QUARRY_DEVICE_LOST == 5 && QUARRY_CUDA_ERROR == 6,
               "statuses");
#define AT(field, index) (offsetof(quarry_stats, field) == (index) * sizeof(uint64_t))
_Static_assert(sizeof(quarry_stats) == 128 && AT(live_bytes, 0) && AT(reserved_bytes, 1) &&
                   AT(peak_live_bytes, 2) && AT(peak_reserved_bytes, 3) && AT(allocations, 4) &&
                   AT(deallocations, 5) && AT(moved_bytes, 6),
               "counters");

#define CHECK(condition) \
  if (!(condition)) return #condition

/// Returns the first condition that does not hold, or an empty string.
const char* first_failure_in_c(int device) {  // NOLINT(misc-use-internal-linkage)
  const char* spec = NULL;
  void* block = NULL;
  void* refused = NULL;
  quarry_stats stats;
  CHECK(quarry_set_allocator(device, "direct:limit=8MiB") == QUARRY_SUCCESS);
  const quarry_status status = quarry_set_allocator(device, "no-such-strategy");
  CHECK(status == QUARRY_INVALID_ARGUMENT && strlen(quarry_last_error()) > 0);
  CHECK(quarry_get_allocator(device, &spec) == QUARRY_SUCCESS && strstr(spec, "direct") == spec);
  CHECK(quarry_allocate(device, 1000, NULL, &block) == QUARRY_SUCCESS && block != NULL);
  CHECK(quarry_allocate(device, 9 << 20, NULL, &refused) == QUARRY_OUT_OF_MEMORY);
  CHECK(quarry_use_on(block, NULL) == QUARRY_SUCCESS);
  CHECK(quarry_get_stats(device, &stats) == QUARRY_SUCCESS && stats.live_bytes == 1000);
  CHECK(quarry_free(block, NULL) == QUARRY_SUCCESS && quarry_free(NULL, NULL) == QUARRY_SUCCESS);
  CHECK(quarry_free(block, NULL) == QUARRY_INVALID_ARGUMENT);
  CHECK(quarry_trim(device) == QUARRY_SUCCESS);
  CHECK(quarry_get_stats(device, &stats) == QUARRY_SUCCESS && stats.reserved_bytes == 0);
  CHECK(stats.peak_live_bytes == 1000 && stats.allocations == 1 && stats.deallocations == 1);
  CHECK(quarry_set_allocator(QUARRY_HOST, "async") == QUARRY_UNSUPPORTED);
  CHECK(quarry_set_allocator(device, "pool") == QUARRY_SUCCESS);
  return "";
}
