/* Only the directory is trusted, as in numpy.load: a file that was written to a pipe has no sizes
 * and checksums in its headers, and one that was appended to has entries that no longer count. */
#include <errno.h>
#include <string.h>
#include <sys/stat.h>

#include "checksum.h"
#include "npy.h"
#include "npz.h"
#include "zip.h"

enum { END_SIZE = 22, ZIP64_LOCATOR_SIZE = 20, MAX_COMMENT = UINT16_MAX };

typedef struct {
  FILE* file;
  uint64_t size;
} Archive;

/* What the directory says of one file. */
typedef struct {
  char name[MAX_NAME + 1];
  size_t name_length;
  uint64_t offset, size, checksum;
  bool is_compressed;
} Record;

static OrtStatus* damaged(void) { return failure("it is damaged, or not an .npz file"); }

/* A little-endian number, or 0 past the end of the file. */
static uint64_t get(const Archive* archive, size_t bytes) {
  uint64_t number = 0;
  return fread(&number, bytes, 1, archive->file) ? number : 0;
}

static uint64_t position(const Archive* archive) { return (uint64_t)ftello(archive->file); }

static bool go_to(const Archive* archive, uint64_t offset) {
  return offset <= archive->size && fseeko(archive->file, (off_t)offset, SEEK_SET) == 0;
}

static bool has_at(const Archive* archive, uint64_t offset, uint32_t signature) {
  return go_to(archive, offset) && get(archive, 4) == signature;
}

static OrtStatus* find_directory(const Archive* archive, uint64_t* start, uint64_t* size) {
  uint64_t end = archive->size - END_SIZE;
  for (size_t comment = 0; !has_at(archive, end, END_SIGNATURE); ++comment, --end) {
    if (comment == MAX_COMMENT || end > archive->size) return damaged();
  }
  get(archive, 8); /* disks and counts */
  *size = get(archive, 4);
  *start = get(archive, 4);
  if (!has_at(archive, end - ZIP64_LOCATOR_SIZE, ZIP64_LOCATOR_SIGNATURE)) return NULL;
  get(archive, 4); /* disk */
  const uint64_t long_end = get(archive, 8);
  if (!has_at(archive, long_end, ZIP64_END_SIGNATURE)) return damaged();
  go_to(archive, long_end + 40); /* past versions, disks and counts */
  *size = get(archive, 8);
  *start = get(archive, 8);
  return NULL;
}

/* Moves `next` from this record to the one after it. */
static OrtStatus* read_record(const Archive* archive, uint64_t* next, Record* record) {
  if (!has_at(archive, *next, DIRECTORY_SIGNATURE)) return damaged();
  get(archive, 6); /* versions and flags */
  record->is_compressed = get(archive, 2) != 0;
  get(archive, 4); /* time and date */
  record->checksum = get(archive, 4);
  const uint64_t stored_size = get(archive, 4);
  record->size = get(archive, 4);
  record->name_length = get(archive, 2);
  const uint64_t fields_length = get(archive, 2), comment_length = get(archive, 2);
  get(archive, 8); /* disk and attributes */
  record->offset = get(archive, 4);
  if (record->name_length > MAX_NAME) return failure("the name of an array is too long");
  if (!fread(record->name, record->name_length, 1, archive->file)) return damaged();
  record->name[record->name_length] = '\0';

  const uint64_t fields_end = position(archive) + fields_length;
  for (uint64_t field = position(archive); field < fields_end;) {
    if (!go_to(archive, field)) return damaged();
    const bool is_zip64 = get(archive, 2) == ZIP64_FIELD;
    field += 4 + get(archive, 2);
    if (is_zip64 && record->size == UINT32_MAX) record->size = get(archive, 8);
    if (is_zip64 && stored_size == UINT32_MAX) get(archive, 8);
    if (is_zip64 && record->offset == UINT32_MAX) record->offset = get(archive, 8);
  }
  *next = fields_end + comment_length;
  return NULL;
}

/* No checksum covers a name, but the archive has each twice. */
static OrtStatus* go_to_contents(const Archive* archive, const Record* record) {
  char name[MAX_NAME];
  if (!has_at(archive, record->offset, FILE_SIGNATURE)) return damaged();
  go_to(archive, record->offset + 26); /* past what the directory has too */
  const uint64_t name_length = get(archive, 2), fields_length = get(archive, 2);
  const bool is_named = name_length == record->name_length &&
                        fread(name, name_length, 1, archive->file) &&
                        memcmp(name, record->name, name_length) == 0;
  return is_named && go_to(archive, position(archive) + fields_length) ? NULL : damaged();
}

static OrtStatus* read_array(const Archive* archive, const Record* record, Tensors* tensors) {
  if (record->is_compressed) {
    return failure("it is compressed or damaged: write it with numpy.savez");
  }
  if (record->size > archive->size - position(archive)) return damaged();
  NpyHeader header;
  Layout layout;
  void* data = NULL;
  TRY(npy_read_header(archive->file, &header, &layout));
  if (record->size < header.size || record->size - header.size != header.data_size) {
    return damaged();
  }
  TRY(tensors_create(tensors, record->name, &layout, &data));
  if (header.data_size > 0 && !fread(data, header.data_size, 1, archive->file)) return damaged();
  const uint32_t of_header = checksum(0, header.bytes, header.size);
  return checksum(of_header, data, header.data_size) == record->checksum ? NULL : damaged();
}

static OrtStatus* read_archive(FILE* file, Tensors* tensors) {
  struct stat status;
  if (fstat(fileno(file), &status) != 0 || !S_ISREG(status.st_mode)) {
    return failure("it is a folder, a pipe or a device, not a file");
  }
  const Archive archive = {file, (uint64_t)status.st_size};
  uint64_t start = 0, size = 0;
  TRY(find_directory(&archive, &start, &size));
  for (uint64_t next = start; next - start < size;) {
    Record record;
    TRY(read_record(&archive, &next, &record));
    TRY(go_to_contents(&archive, &record));
    char* const suffix = strrchr(record.name, '.');
    if (suffix == NULL || strcmp(suffix, NPY_SUFFIX) != 0) continue;
    *suffix = '\0';
    TRY(read_array(&archive, &record, tensors));
  }
  return NULL;
}

OrtStatus* npz_read(const char* path, Tensors* tensors) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) return failure("%s: %s", path, strerror(errno));
  OrtStatus* status = read_archive(file, tensors);
  fclose(file);
  if (status != NULL) tensors_clear(tensors);
  return about(path, status);
}
