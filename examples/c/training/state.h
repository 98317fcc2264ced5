/* The training state, and the files that hold it. */
#pragma once

#include "tensors.h"

/* The state is a list of what its file holds: the format's version, and for each of the graph's
 * inputs NAME that is not part of a batch, the tensor "state/NAME". */
OrtStatus* state_read(const char* path, Tensors* state);

/* The place that holds the graph's input of this name, or NULL if that is not in the state. */
OrtValue** state_find(const Tensors* state, const char* name);

/* Takes the values of a checkpoint of the same model. On failure, the state stays as it was. */
OrtStatus* state_load(Tensors* state, const char* path);
