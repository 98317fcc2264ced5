#include "atomic_file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static OrtStatus* cannot_write(void) { return failure("cannot write it: %s", strerror(errno)); }

/* Closes the descriptor. */
static OrtStatus* write_to_disk(int descriptor, Writer writer, const void* contents) {
  FILE* file = fdopen(descriptor, "wb");
  if (file == NULL) {
    close(descriptor);
    return failure("out of memory");
  }
  OrtStatus* status = writer(file, contents);
  if (status == NULL && (fflush(file) || ferror(file) || fsync(descriptor))) {
    status = cannot_write();
  }
  if (fclose(file) != 0 && status == NULL) status = cannot_write();
  return status;
}

/* Makes a new name last. Where that cannot be done, a loss of power brings back the old file. */
static void sync_folder(const char* folder) {
  const int descriptor = open(folder, O_RDONLY);
  if (descriptor < 0) return;
  fsync(descriptor);
  close(descriptor);
}

OrtStatus* write_atomically(const char* path, Writer writer, const void* contents) {
  struct stat earlier;
  const int exists = stat(path, &earlier) == 0;
  if (exists && !S_ISREG(earlier.st_mode)) return failure("it is a folder or a device");

  char partial[PATH_MAX];
  if (snprintf(partial, sizeof partial, "%s.partial-XXXXXX", path) >= PATH_MAX) {
    return failure("the path is too long");
  }
  const int descriptor = mkstemp(partial);
  if (descriptor < 0) return cannot_write();
  if (exists) fchmod(descriptor, earlier.st_mode & 0777);
  OrtStatus* status = write_to_disk(descriptor, writer, contents);
  if (status == NULL && rename(partial, path) != 0) status = cannot_write();
  if (status != NULL) {
    unlink(partial);
    return status;
  }
  sync_folder(dirname(partial));
  return NULL;
}
