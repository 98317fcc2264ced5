#include "finite.h"

#include <string.h>

#include "tensors.h"

/* The exponent's bits are all set in a NaN or an infinity, and in a float64 they lie in the second
 * word. An app's -ffast-math would remove a call of isfinite. */
static bool has_full_exponent(const char* words, size_t count, size_t stride, uint32_t exponent) {
  uint32_t found = 0;
  for (size_t i = 0; i < count; ++i) {
    uint32_t word;
    memcpy(&word, words + i * stride, sizeof word);
    found |= (word & exponent) == exponent;
  }
  return found;
}

OrtStatus* check_finite(OrtValue* value) {
  Layout layout;
  void* data = NULL;
  TRY(layout_of(value, &layout));
  TRY(ort()->GetTensorMutableData(value, &data));
  size_t count = 1;
  for (size_t axis = 0; axis < layout.rank; ++axis) count *= (size_t)layout.sizes[axis];
  const bool is_float32 = layout.type == ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
  if (!is_float32 && layout.type != ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE) {
    return failure("it is neither float32 nor float64");
  }
  if (count == 0) return NULL;
  const bool is_bad = is_float32 ? has_full_exponent(data, count, 4, 0x7f800000)
                                 : has_full_exponent((char*)data + 4, count, 8, 0x7ff00000);
  return is_bad ? failure("it is not finite, so this batch was not used") : NULL;
}
