#include "trainer.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "graph.h"
#include "npz.h"
#include "state.h"

static const char LOSS[] = "step/loss";
static const char NEXT[] = "next/";
/* A step with this metadata may write over the state: it does so only once nothing can fail. */
static const char IN_PLACE[] = "l2norm_in_place";

struct Trainer {
  Tensors state;
  Graph step, eval;
  OrtValue*** updated; /* for each output of the step, its place in the state, or NULL */
  bool is_in_place;
};

static bool is_next(const char* name) { return strncmp(name, NEXT, sizeof NEXT - 1) == 0; }

/* The step's other outputs are the gradients, which would stay in memory if they were fetched. */
static bool is_loss_or_next(const char* name) { return strcmp(name, LOSS) == 0 || is_next(name); }

static OrtStatus* join(char path[PATH_MAX], const char* folder, const char* stem,
                       const char* extension) {
  const int length = snprintf(path, PATH_MAX, "%s/%s.%s", folder, stem, extension);
  return length < PATH_MAX ? NULL : failure("the folder's path is too long");
}

static OrtStatus* match_outputs_to_state(Trainer* trainer) {
  const Tensors* outputs = &trainer->step.outputs;
  if (tensors_find(outputs, LOSS) == NULL) return failure("it is not a training step");
  trainer->updated = calloc(outputs->count, sizeof *trainer->updated);
  if (trainer->updated == NULL) return failure("out of memory");
  for (size_t i = 0; i < outputs->count; ++i) {
    if (!is_next(outputs->names[i])) continue;
    const char* name = outputs->names[i] + sizeof NEXT - 1;
    trainer->updated[i] = state_find(&trainer->state, name);
    if (trainer->updated[i] == NULL) return failure("the initial state lacks its '%s'", name);
  }
  return NULL;
}

static OrtStatus* open_files(Trainer* trainer, const OrtEnv* env, const OrtSessionOptions* options,
                             const char* folder, const char* extension) {
  char path[PATH_MAX];
  TRY(join(path, folder, "initial_state", "npz"));
  TRY(state_read(path, &trainer->state));
  TRY(join(path, folder, "eval_model", extension));
  TRY(graph_open(&trainer->eval, env, options, path, &trainer->state, NULL));
  TRY(join(path, folder, "step_model", extension));
  TRY(graph_open(&trainer->step, env, options, path, &trainer->state, is_loss_or_next));
  TRY(graph_has_metadata(&trainer->step, IN_PLACE, &trainer->is_in_place));
  return about(path, match_outputs_to_state(trainer));
}

OrtStatus* trainer_open(const OrtEnv* env, const OrtSessionOptions* options, const char* folder,
                        const char* extension, Trainer** trainer) {
  *trainer = calloc(1, sizeof **trainer);
  if (*trainer == NULL) return failure("out of memory");
  OrtStatus* status = open_files(*trainer, env, options, folder, extension);
  if (status != NULL) {
    trainer_close(*trainer);
    *trainer = NULL;
  }
  return status;
}

void trainer_close(Trainer* trainer) {
  if (trainer == NULL) return;
  tensors_clear(&trainer->state);
  graph_close(&trainer->step);
  graph_close(&trainer->eval);
  free(trainer->updated);
  free(trainer);
}

static OrtStatus* read_loss(OrtValue* value, double* loss) {
  Layout layout;
  void* data = NULL;
  TRY(layout_of(value, &layout));
  TRY(ort()->GetTensorMutableData(value, &data));
  switch (layout.type) {
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT:
      *loss = *(float*)data;
      return NULL;
    case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE:
      *loss = *(double*)data;
      return NULL;
    default:
      return failure("the loss is neither float32 nor float64");
  }
}

OrtStatus* trainer_step(Trainer* trainer, const Tensors* batch, double* loss) {
  Tensors* const outputs = &trainer->step.outputs;
  for (size_t i = 0; i < outputs->count && trainer->is_in_place; ++i) {
    if (trainer->updated[i] != NULL) outputs->values[i] = *trainer->updated[i];
  }
  OrtStatus* status = graph_run(&trainer->step, batch);
  if (status == NULL) status = read_loss(*tensors_find(outputs, LOSS), loss);
  for (size_t i = 0; i < outputs->count; ++i) {
    OrtValue** const place = trainer->updated[i];
    if (place == NULL) {
      ort()->ReleaseValue(outputs->values[i]);
    } else if (!trainer->is_in_place) {
      /* The new value takes the place of the old, unless the step failed. */
      ort()->ReleaseValue(status == NULL ? *place : outputs->values[i]);
      if (status == NULL) *place = outputs->values[i];
    }
    outputs->values[i] = NULL;
  }
  return status;
}

OrtStatus* trainer_predict(Trainer* trainer, const Tensors* inputs, Tensors* outputs) {
  Tensors* const results = &trainer->eval.outputs;
  OrtStatus* status = graph_run(&trainer->eval, inputs);
  for (size_t i = 0; i < results->count; ++i) {
    if (status == NULL) {
      status = tensors_add(outputs, results->names[i], results->values[i]);
    } else {
      ort()->ReleaseValue(results->values[i]);
    }
    results->values[i] = NULL;
  }
  return status;
}

OrtStatus* trainer_save(const Trainer* trainer, const char* checkpoint) {
  return npz_write(checkpoint, &trainer->state);
}

OrtStatus* trainer_load(Trainer* trainer, const char* checkpoint) {
  return state_load(&trainer->state, checkpoint);
}

/* The elements of a scalar or a vector in the state. */
static OrtStatus* elements_of(const Trainer* trainer, const char* name,
                              ONNXTensorElementDataType type, void** data, size_t* count) {
  OrtValue** value = state_find(&trainer->state, name);
  Layout layout = {0};
  if (value != NULL) TRY(layout_of(*value, &layout));
  *count = layout.rank == 0 ? 1 : (size_t)layout.sizes[0];
  if (layout.type != type || layout.rank > 1 || *count == 0) {
    return failure("the state has no usable '%s'", name);
  }
  return ort()->GetTensorMutableData(*value, data);
}

OrtStatus* trainer_steps(const Trainer* trainer, int64_t* steps) {
  void* data = NULL;
  size_t count = 0;
  TRY(elements_of(trainer, "optimizer/steps", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &data, &count));
  *steps = *(int64_t*)data;
  return NULL;
}

OrtStatus* trainer_learning_rates(Trainer* trainer, double** rates, size_t* count) {
  void* data = NULL;
  TRY(elements_of(trainer, "optimizer/learning_rates", ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, &data,
                  count));
  *rates = data;
  return NULL;
}
