// Preloaded, it makes every file system as poor as Mountpoint for S3: no renames, and no links.
#include <errno.h>

static int Refuse(void) {
  errno = ENOSYS;
  return -1;
}

// NOLINTBEGIN(readability-identifier-naming,misc-unused-parameters)
int rename(const char* from, const char* to) {
  (void)from, (void)to;
  return Refuse();
}

int link(const char* from, const char* to) {
  (void)from, (void)to;
  return Refuse();
}
// NOLINTEND(readability-identifier-naming,misc-unused-parameters)
