#include "npy.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "elements are stored as they lie");

/* A header is this, the length of its text in two bytes, and the text. It ends in the version:
 * versions 2 and 3 give the length in four bytes. */
static const char MAGIC[] = {'\x93', 'N', 'U', 'M', 'P', 'Y', 1, 0};
enum { VERSION_AT = 6, TEXT_START = sizeof MAGIC + 2 };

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

/* The start of a key's value in a text like {'descr': '<f4', 'shape': (10, 64), ...}, or "". */
static const char* value_of(const char* text, const char* key) {
  const char* found = strstr(text, key);
  if (found == NULL) return "";
  found += strlen(key);
  found += strspn(found, "'\" ");
  return *found == ':' ? found + strspn(found, ": ") : "";
}

static ONNXTensorElementDataType type_of(const char* descr) {
  char order = 0, code[4] = "";
  sscanf(descr, "%*1['\"]%c%3[a-z0-9]", &order, code);
  for (size_t type = 0; type < CODE_COUNT && order != '>'; ++type) {
    if (CODES[type] && strcmp(CODES[type] + 1, code) == 0) return (ONNXTensorElementDataType)type;
  }
  return ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
}

static OrtStatus* parse(const char* text, Layout* layout) {
  const char* const order = value_of(text, "fortran_order");
  const char* const shape = value_of(text, "shape");
  if (*shape != '(' || (*order != 'F' && *order != 'T')) return damaged();
  *layout = (Layout){.type = type_of(value_of(text, "descr"))};
  for (const char* next = shape + 1; *next != ')';) {
    char* end = NULL;
    const int64_t size = strtoll(next, &end, 10);
    if (end == next || size < 0 || layout->rank == MAX_RANK) return damaged();
    layout->sizes[layout->rank++] = size;
    next = end + strspn(end, "L, "); /* Python 2 wrote 10L. */
  }
  if (*order == 'T' && layout->rank > 1) {
    return failure("an array is not in C order: save it after numpy.ascontiguousarray");
  }
  return NULL;
}

OrtStatus* npy_read_header(FILE* file, NpyHeader* header, Layout* layout) {
  char* bytes = header->bytes;
  if (!fread(bytes, sizeof MAGIC, 1, file) || memcmp(bytes, MAGIC, VERSION_AT) != 0)
    return damaged();
  const int version = (unsigned char)bytes[VERSION_AT];
  if (version < 1 || version > 3) return failure("an array has the unknown version %d", version);
  const size_t length_size = version == 1 ? 2 : 4, text_start = sizeof MAGIC + length_size;
  uint32_t length = 0;
  if (!fread(bytes + sizeof MAGIC, length_size, 1, file)) return damaged();
  memcpy(&length, bytes + sizeof MAGIC, length_size);
  if (length > NPY_MAX_HEADER - text_start || !fread(bytes + text_start, length, 1, file)) {
    return damaged();
  }
  header->size = text_start + length;
  bytes[header->size] = '\0';
  TRY(parse(bytes + text_start, layout));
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
