#include "npy.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "elements are stored as they lie");

/* A header is this, the length of its text in two bytes, and the text. */
static const char MAGIC[] = {'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0};
enum { TEXT_START = sizeof MAGIC + 2 };

/* NumPy's code for a type ends in the size of an element. */
static const char* const CODES[] = {
    [ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL] = "|b1",  [ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16] = "<f2",
    [ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT] = "<f4", [ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE] = "<f8",
    [ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8] = "|i1",  [ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8] = "|u1",
    [ONNX_TENSOR_ELEMENT_DATA_TYPE_INT16] = "<i2", [ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT16] = "<u2",
    [ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32] = "<i4", [ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT32] = "<u4",
    [ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64] = "<i8", [ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64] = "<u8",
};
enum { CODE_COUNT = sizeof CODES / sizeof *CODES };

static OrtStatus* damaged(void) { return failure("an array's header is damaged"); }

static OrtStatus* count_bytes(const Layout* layout, uint64_t* size) {
  if ((size_t)layout->type >= CODE_COUNT || CODES[layout->type] == NULL) {
    return failure("an array's elements are not booleans, integers or little-endian floats");
  }
  *size = (uint64_t)(CODES[layout->type][2] - '0');
  for (size_t axis = 0; axis < layout->rank; ++axis) {
    if (__builtin_mul_overflow(*size, layout->sizes[axis], size)) return damaged();
  }
  return NULL;
}

/* The text is like {'descr': '<f4', 'fortran_order': False, 'shape': (10, 64), } */
static OrtStatus* parse(const char* text, Layout* layout) {
  char code[16];
  char is_fortran[6];
  int shape_start = 0;
  sscanf(text, "{'descr': '%15[^']', 'fortran_order': %5[^,], 'shape': (%n", code, is_fortran,
         &shape_start);
  if (shape_start == 0) return damaged();
  if (strcmp(is_fortran, "False") != 0) {
    return failure("an array is not in C order: save it after numpy.ascontiguousarray");
  }
  *layout = (Layout){.type = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED};
  for (size_t type = 0; type < CODE_COUNT; ++type) {
    if (CODES[type] && strcmp(CODES[type], code) == 0) layout->type = type;
  }
  for (const char* next = text + shape_start; *next != ')';) {
    char* end = NULL;
    const int64_t size = strtoll(next, &end, 10);
    if (end == next || size < 0 || layout->rank == MAX_RANK) return damaged();
    layout->sizes[layout->rank++] = size;
    next = end + strspn(end, ", ");
  }
  return NULL;
}

OrtStatus* npy_read_header(FILE* file, NpyHeader* header, Layout* layout) {
  char* bytes = header->bytes;
  if (!fread(bytes, TEXT_START, 1, file) || memcmp(bytes, MAGIC, sizeof MAGIC)) return damaged();
  uint16_t length = 0;
  memcpy(&length, bytes + sizeof MAGIC, sizeof length);
  header->size = TEXT_START + (size_t)length;
  if (header->size > NPY_MAX_HEADER || !fread(bytes + TEXT_START, length, 1, file)) {
    return damaged();
  }
  bytes[header->size] = '\0';
  TRY(parse(bytes + TEXT_START, layout));
  return count_bytes(layout, &header->data_size);
}

OrtStatus* npy_make_header(const Layout* layout, NpyHeader* header) {
  TRY(count_bytes(layout, &header->data_size));
  char* const bytes = header->bytes;
  char* const limit = bytes + sizeof header->bytes;
  char* end = bytes + TEXT_START;
  end += snprintf(end, (size_t)(limit - end), "{'descr': '%s', 'fortran_order': False, 'shape': (",
                  CODES[layout->type]);
  for (size_t axis = 0; axis < layout->rank; ++axis) {
    end += snprintf(end, (size_t)(limit - end), "%" PRId64 ", ", layout->sizes[axis]);
  }
  end += snprintf(end, (size_t)(limit - end), "), }");
  while ((end + 1 - bytes) % NPY_ALIGNMENT != 0) *end++ = ' ';
  *end++ = '\n';

  header->size = (size_t)(end - bytes);
  const uint16_t length = (uint16_t)(header->size - TEXT_START);
  memcpy(bytes, MAGIC, sizeof MAGIC);
  memcpy(bytes + sizeof MAGIC, &length, sizeof length);
  return NULL;
}
