/* The training state, and the files that hold it. */
#pragma once

#include "tensors.h"

typedef struct {
  /* What a checkpoint holds: its version and fingerprint, and "state/NAME" for each of the graphs'
   * inputs NAME that is not part of a batch. From `first_gradient` on come pairs of places that are
   * mostly empty: for a batch's gradient, and for the sum of those that are held. Graphs point at
   * the places, so only the values ever change. */
  Tensors tensors;
  size_t first_gradient;
  int64_t version;
  uint64_t fingerprint; /* of the frozen weights, or 0 if there are none */
} State;

/* The state starts as {0}, and its tensors need clearing even if this fails. */
OrtStatus* state_open(State* state, const char* path);

/* The place that holds the graphs' input of this name, or NULL if that is not in the state. */
OrtValue** state_find(const State* state, const char* name);

/* The elements of a scalar or a vector. */
OrtStatus* state_elements(const State* state, const char* name, ONNXTensorElementDataType type,
                          void** data, size_t* count);

/* Where the number of batches whose gradients are held lies. Format 1 has none. */
OrtStatus* state_held_batches(const State* state, int64_t** count);

/* Frees the held gradients, and holds the batch's in their place or frees those too. */
void state_replace_held(State* state, bool holds_new);

/* Takes the values of a checkpoint of the same model. On failure, the state stays as it was. */
OrtStatus* state_load(State* state, const char* path);
