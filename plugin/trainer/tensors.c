#include "tensors.h"

#include <stdlib.h>
#include <string.h>

OrtStatus* layout_from(const OrtTensorTypeAndShapeInfo* info, Layout* layout) {
  TRY(ort()->GetTensorElementType(info, &layout->type));
  TRY(ort()->GetDimensionsCount(info, &layout->rank));
  if (layout->rank > MAX_RANK) return failure("a tensor has more than %d axes", MAX_RANK);
  return ort()->GetDimensions(info, layout->sizes, layout->rank);
}

OrtStatus* layout_of(const OrtValue* value, Layout* layout) {
  OrtTensorTypeAndShapeInfo* info = NULL;
  TRY(ort()->GetTensorTypeAndShape(value, &info));
  OrtStatus* status = layout_from(info, layout);
  ort()->ReleaseTensorTypeAndShapeInfo(info);
  return status;
}

bool layouts_equal(const Layout* first, const Layout* second) {
  return first->type == second->type && first->rank == second->rank &&
         memcmp(first->sizes, second->sizes, first->rank * sizeof *first->sizes) == 0;
}

OrtStatus* tensors_add(Tensors* tensors, const char* name, OrtValue* value) {
  OrtValue** const earlier = tensors_find(tensors, name);
  if (earlier != NULL) {
    ort()->ReleaseValue(*earlier);
    *earlier = value;
    return NULL;
  }
  char** names = realloc(tensors->names, (tensors->count + 1) * sizeof *names);
  if (names != NULL) tensors->names = names;
  OrtValue** values = realloc(tensors->values, (tensors->count + 1) * sizeof *values);
  if (values != NULL) tensors->values = values;
  char* own_name = names != NULL && values != NULL ? strdup(name) : NULL;
  if (own_name == NULL) {
    ort()->ReleaseValue(value);
    return failure("out of memory");
  }
  names[tensors->count] = own_name;
  values[tensors->count++] = value;
  return NULL;
}

OrtStatus* tensors_create(Tensors* tensors, const char* name, const Layout* layout, void** data) {
  OrtAllocator* allocator = NULL;
  OrtValue* value = NULL;
  TRY(ort()->GetAllocatorWithDefaultOptions(&allocator));
  TRY(ort()->CreateTensorAsOrtValue(allocator, layout->sizes, layout->rank, layout->type, &value));
  TRY(tensors_add(tensors, name, value));
  return ort()->GetTensorMutableData(value, data);
}

OrtValue** tensors_find(const Tensors* tensors, const char* name) {
  for (size_t i = 0; i < tensors->count; ++i) {
    if (strcmp(tensors->names[i], name) == 0) return &tensors->values[i];
  }
  return NULL;
}

void tensors_clear(Tensors* tensors) {
  for (size_t i = 0; i < tensors->count; ++i) {
    free(tensors->names[i]);
    ort()->ReleaseValue(tensors->values[i]);
  }
  free(tensors->names);
  free(tensors->values);
  *tensors = (Tensors){0};
}
