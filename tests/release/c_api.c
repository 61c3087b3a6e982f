#include <stddef.h>
#include <string.h>

#include <quarry/quarry.h>

#define CHECK(condition) \
  if (!(condition)) return #condition

/// Returns the first condition that does not hold, or an empty string.
const char* first_failure_in_c(int device) {  // NOLINT(misc-use-internal-linkage)
  void* block = NULL;
  void* refused = NULL;
  quarry_stats before;
  quarry_stats after;
  CHECK(quarry_get_stats(device, &before) == QUARRY_SUCCESS);
  CHECK(quarry_allocate(device, 1 << 20, NULL, &block) == QUARRY_SUCCESS && block != NULL);
  const quarry_status status = quarry_allocate(device, (size_t)1 << 60, NULL, &refused);
  CHECK(status != QUARRY_SUCCESS && strlen(quarry_last_error()) > 0);
  CHECK(quarry_get_stats(device, &after) == QUARRY_SUCCESS);
  CHECK(after.live_bytes == before.live_bytes + (1 << 20));
  CHECK(quarry_free(block, NULL) == QUARRY_SUCCESS);
  CHECK(quarry_trim(device) == QUARRY_SUCCESS);
  CHECK(quarry_get_stats(device, &after) == QUARRY_SUCCESS);
  CHECK(after.live_bytes == before.live_bytes);
  return "";
}
