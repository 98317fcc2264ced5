/* Named tensors: a batch, the training state, or a model's outputs. */
#pragma once

#include <stdbool.h>

#include "runtime.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { MAX_RANK = 32 };

/* A tensor's type and shape. */
typedef struct {
  ONNXTensorElementDataType type;
  size_t rank;
  int64_t sizes[MAX_RANK];
} Layout;

OrtStatus* layout_from(const OrtTensorTypeAndShapeInfo* info, Layout* layout);
OrtStatus* layout_of(const OrtValue* value, Layout* layout);
bool layouts_equal(const Layout* first, const Layout* second);

/* A list that owns its names and values. It starts as {0}. */
typedef struct {
  size_t count;
  char** names;
  OrtValue** values;
} Tensors;

/* The list takes over the value, even if this fails. It replaces any value of the same name. */
OrtStatus* tensors_add(Tensors* tensors, const char* name, OrtValue* value);

/* Adds a new tensor, and gives the address of its elements for the caller to fill. */
OrtStatus* tensors_create(Tensors* tensors, const char* name, const Layout* layout, void** data);

/* The place in the list that holds the value of this name, or NULL. */
OrtValue** tensors_find(const Tensors* tensors, const char* name);

void tensors_clear(Tensors* tensors);

#ifdef __cplusplus
}
#endif
