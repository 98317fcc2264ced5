#include "npz.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "atomic_file.h"
#include "npy.h"

/* An archive is a header, a name, extra fields and the contents for each file, then a directory of
 * them all, then an end record. ZIP64 is the extension that holds sizes of 4 GiB and more. */
enum {
  FILE_SIGNATURE = 0x04034b50,
  DIRECTORY_SIGNATURE = 0x02014b50,
  ZIP64_END_SIGNATURE = 0x06064b50,
  ZIP64_LOCATOR_SIGNATURE = 0x07064b50,
  END_SIGNATURE = 0x06054b50,
  END_SIZE = 22,
  ZIP64_VERSION = 45,
  ZIP64_FIELD = 1,
  PADDING_FIELD = 0xd935,
  UTF8_NAME_FLAG = 0x800,
  JANUARY_1_1980 = 0x21,
  MAX_NAME = 4096,
};
static const char SUFFIX[] = ".npy";
enum { SUFFIX_LENGTH = sizeof SUFFIX - 1 };

static uint32_t checksum_of(const NpyHeader* header, const void* data) {
  uint32_t table[256];
  for (uint32_t byte = 0; byte < 256; ++byte) {
    uint32_t rest = byte;
    for (int bit = 0; bit < 8; ++bit) rest = (rest >> 1) ^ (rest & 1 ? 0xedb88320 : 0);
    table[byte] = rest;
  }
  const uint8_t* const parts[] = {(const uint8_t*)header->bytes, data};
  const uint64_t sizes[] = {header->size, header->data_size};
  uint32_t crc = UINT32_MAX;
  for (int part = 0; part < 2; ++part) {
    for (size_t i = 0; i < sizes[part]; ++i) crc = (crc >> 8) ^ table[(crc ^ parts[part][i]) & 255];
  }
  return ~crc;
}

/* Reading. A file's own header says all that is needed, so the directory is not read. */

/* A little-endian number, or 0 past the end of the file. */
static uint64_t get(FILE* file, size_t bytes) {
  uint64_t number = 0;
  return fread(&number, bytes, 1, file) ? number : 0;
}

static OrtStatus* damaged(void) { return failure("it is damaged, or not an .npz file"); }

static OrtStatus* read_array(FILE* file, off_t file_size, Tensors* tensors) {
  get(file, 4); /* version and flags */
  const bool is_compressed = get(file, 2) != 0;
  get(file, 4); /* time and date */
  const uint64_t checksum = get(file, 4);
  get(file, 8); /* The .npy header gives the size too. */
  const size_t name_length = get(file, 2);
  const off_t extra_length = (off_t)get(file, 2);

  char name[MAX_NAME];
  if (name_length < SUFFIX_LENGTH || name_length > sizeof name) return damaged();
  char* const suffix = name + name_length - SUFFIX_LENGTH;
  if (!fread(name, name_length, 1, file) || memcmp(suffix, SUFFIX, SUFFIX_LENGTH)) return damaged();
  *suffix = '\0';
  if (is_compressed) return failure("it is compressed or damaged: write it with numpy.savez");
  if (fseeko(file, extra_length, SEEK_CUR) != 0) return damaged();

  NpyHeader header;
  Layout layout;
  void* data = NULL;
  TRY(npy_read_header(file, &header, &layout));
  if (header.data_size > (uint64_t)(file_size - ftello(file))) return damaged();
  TRY(tensors_create(tensors, name, &layout, &data));
  if (header.data_size > 0 && !fread(data, header.data_size, 1, file)) return damaged();
  return checksum_of(&header, data) == checksum ? NULL : damaged();
}

static OrtStatus* read_archive(FILE* file, Tensors* tensors) {
  if (fseeko(file, -END_SIZE, SEEK_END) != 0) return damaged();
  const off_t file_size = ftello(file) + END_SIZE;
  if (get(file, 4) != END_SIGNATURE) return damaged();
  rewind(file);
  uint64_t signature = 0;
  while ((signature = get(file, 4)) == FILE_SIGNATURE) TRY(read_array(file, file_size, tensors));
  return signature == DIRECTORY_SIGNATURE ? NULL : damaged();
}

OrtStatus* npz_read(const char* path, Tensors* tensors) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) return failure("%s: %s", path, strerror(errno));
  OrtStatus* status = read_archive(file, tensors);
  fclose(file);
  if (status != NULL) tensors_clear(tensors);
  return about(path, status);
}

/* Writing. Every size is in the ZIP64 form, so that large files need no code of their own. */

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
  fprintf(file, "%s%s", entry->name, SUFFIX);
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
                   checksum_of(&header, data)};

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
  for (size_t i = 0; i < tensors->count && status == NULL; ++i) {
    status = write_array(file, tensors->names[i], tensors->values[i], &entries[i]);
  }
  if (status == NULL) write_directory(file, entries, tensors->count);
  free(entries);
  return status;
}

OrtStatus* npz_write(const char* path, const Tensors* tensors) {
  return about(path, write_atomically(path, write_archive, tensors));
}
