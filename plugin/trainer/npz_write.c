/* Every size is in the ZIP64 form, so that large files need no code of their own. */
#include <stdlib.h>
#include <string.h>

#include "atomic_file.h"
#include "checksum.h"
#include "npy.h"
#include "npz.h"
#include "zip.h"

enum {
  ZIP64_VERSION = 45,
  PADDING_FIELD = 0xd935,
  UTF8_NAME_FLAG = 0x800,
  JANUARY_1_1980 = 0x21,
};

typedef struct {
  const char* name;
  uint64_t offset, size;
  uint32_t checksum;
} Entry;

/* A failure to write shows in ferror() at the end. */
static void put(FILE* file, uint64_t number, size_t bytes) { fwrite(&number, bytes, 1, file); }

/* The fields that a file's header and its record in the directory have in common. */
static void put_description(FILE* file, const Entry* entry, size_t extra_length) {
  put(file, ZIP64_VERSION, 2);
  put(file, UTF8_NAME_FLAG, 2);
  put(file, 0, 4); /* no compression, and midnight */
  put(file, JANUARY_1_1980, 2);
  put(file, entry->checksum, 4);
  put(file, UINT64_MAX, 8); /* Both sizes are in the ZIP64 field. */
  put(file, strlen(entry->name) + SUFFIX_LENGTH, 2);
  put(file, extra_length, 2);
}

static void put_name_and_sizes(FILE* file, const Entry* entry, size_t zip64_length) {
  fprintf(file, "%s%s", entry->name, NPY_SUFFIX);
  put(file, ZIP64_FIELD, 2);
  put(file, zip64_length, 2);
  put(file, entry->size, 8);
  put(file, entry->size, 8);
}

static OrtStatus* write_array(FILE* file, const char* name, OrtValue* value, Entry* entry) {
  const size_t name_length = strlen(name) + SUFFIX_LENGTH;
  if (name_length > MAX_NAME) return failure("the name of an array is too long");
  NpyHeader header;
  Layout layout;
  void* data = NULL;
  TRY(layout_of(value, &layout));
  TRY(npy_make_header(&layout, &header));
  TRY(ort()->GetTensorMutableData(value, &data));
  *entry = (Entry){name, (uint64_t)ftello(file), header.size + header.data_size,
                   checksum(checksum(0, header.bytes, header.size), data, header.data_size)};

  /* The padding field holds the alignment, then zeros up to it. */
  enum { HEADER_SIZE = 30, FIELDS_SIZE = 20 + 6 };
  const size_t zeros = -(entry->offset + HEADER_SIZE + name_length + FIELDS_SIZE) % NPY_ALIGNMENT;
  put(file, FILE_SIGNATURE, 4);
  put_description(file, entry, FIELDS_SIZE + zeros);
  put_name_and_sizes(file, entry, 16);
  put(file, PADDING_FIELD, 2);
  put(file, 2 + zeros, 2);
  put(file, NPY_ALIGNMENT, 2);
  for (size_t i = 0; i < zeros; ++i) put(file, 0, 1);
  fwrite(header.bytes, header.size, 1, file);
  if (header.data_size > 0) fwrite(data, header.data_size, 1, file);
  return NULL;
}

static void write_directory(FILE* file, const Entry* entries, size_t count) {
  const uint64_t start = (uint64_t)ftello(file);
  for (const Entry* entry = entries; entry < entries + count; ++entry) {
    put(file, DIRECTORY_SIGNATURE, 4);
    put(file, ZIP64_VERSION, 2);
    put_description(file, entry, 4 + 24);
    put(file, 0, 2);          /* no comment */
    put(file, 0, 8);          /* the first disk, and no attributes */
    put(file, UINT32_MAX, 4); /* The offset is in the ZIP64 field too. */
    put_name_and_sizes(file, entry, 24);
    put(file, entry->offset, 8);
  }
  const uint64_t end = (uint64_t)ftello(file);
  put(file, ZIP64_END_SIGNATURE, 4);
  put(file, 44, 8);            /* the size of the rest of this record */
  put(file, ZIP64_VERSION, 2); /* of the writer */
  put(file, ZIP64_VERSION, 2); /* that a reader needs */
  put(file, 0, 8);             /* the first disk */
  put(file, count, 8);         /* on this disk */
  put(file, count, 8);         /* in all */
  put(file, end - start, 8);
  put(file, start, 8);

  put(file, ZIP64_LOCATOR_SIGNATURE, 4);
  put(file, 0, 4); /* the first disk */
  put(file, end, 8);
  put(file, 1, 4); /* of one */

  put(file, END_SIGNATURE, 4);
  put(file, 0, 4);          /* the first disk */
  put(file, UINT32_MAX, 4); /* The counts are in the ZIP64 record, */
  put(file, UINT64_MAX, 8); /* and so are the size and the offset. */
  put(file, 0, 2);          /* no comment */
}

static OrtStatus* write_archive(FILE* file, const void* contents) {
  const Tensors* tensors = contents;
  Entry* entries = calloc(tensors->count + 1, sizeof *entries);
  if (entries == NULL) return failure("out of memory");
  OrtStatus* status = NULL;
  size_t count = 0;
  for (size_t i = 0; i < tensors->count && status == NULL; ++i) {
    if (tensors->values[i] == NULL) continue;
    status = write_array(file, tensors->names[i], tensors->values[i], &entries[count++]);
  }
  if (status == NULL) write_directory(file, entries, count);
  free(entries);
  return status;
}

OrtStatus* npz_write(const char* path, const Tensors* tensors) {
  return about(path, write_atomically(path, write_archive, tensors));
}
