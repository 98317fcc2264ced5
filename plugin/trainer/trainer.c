#include "trainer.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "finite.h"
#include "graph.h"
#include "npz.h"
#include "places.h"

static const char LOSS[] = "step/loss";
static const Tensors NO_BATCH = {0};

/* In a folder of format 1, `gradient` makes the update too, and there is no other but `eval`. */
struct Trainer {
  State state;
  Graph gradient, sum, update, eval, loss;
};

static OrtStatus* join(char path[PATH_MAX], const char* folder, const char* stem,
                       const char* extension) {
  const int length = snprintf(path, PATH_MAX, "%s/%s.%s", folder, stem, extension);
  return length < PATH_MAX ? NULL : failure("the folder's path is too long");
}

/* ONNX Runtime takes the frozen weights from their file without a look at its checksums. */
static OrtStatus* check_frozen_weights(const char* folder, uint64_t fingerprint) {
  char stem[32], path[PATH_MAX];
  Tensors frozen = {0};
  snprintf(stem, sizeof stem, "frozen_%016" PRIx64, fingerprint);
  TRY(join(path, folder, stem, "npz"));
  TRY(npz_read(path, &frozen));
  tensors_clear(&frozen);
  return NULL;
}

static OrtStatus* open_files(Trainer* trainer, const OrtEnv* env, const OrtSessionOptions* options,
                             const char* folder, const char* extension) {
  char path[PATH_MAX];
  State* const state = &trainer->state;
  TRY(join(path, folder, "initial_state", "npz"));
  TRY(state_open(state, path));
  if (state->fingerprint != 0 && strcmp(extension, "ort") != 0) {
    TRY(check_frozen_weights(folder, state->fingerprint));
  }
  const bool is_split = state->version > 1;
  TRY(join(path, folder, "loss_model", extension));
  const struct {
    Graph* graph;
    const char* stem;
    bool is_there;
  } files[] = {
      {&trainer->gradient, is_split ? "gradient_model" : "step_model", true},
      {&trainer->sum, "sum_model", is_split},
      {&trainer->update, "update_model", is_split},
      {&trainer->eval, "eval_model", true},
      {&trainer->loss, "loss_model", is_split && access(path, F_OK) == 0},
  };
  for (size_t i = 0; i < sizeof files / sizeof *files; ++i) {
    TRY(join(path, folder, files[i].stem, extension));
    if (files[i].is_there) TRY(graph_open(files[i].graph, env, options, path, state));
  }
  return NULL;
}

static OrtStatus* adapt(OrtSessionOptions* options) {
  /* Each session has its own threads, which would spin on the cores that the next one needs. */
  static const char STOP_SPINNING[] = "session.force_spinning_stop";
  int is_set = 0;
  TRY(ort()->HasSessionConfigEntry(options, STOP_SPINNING, &is_set));
  if (!is_set) TRY(ort()->AddSessionConfigEntry(options, STOP_SPINNING, "1"));
  /* A memory pattern's one block would come on top of what the first step took. */
  return ort()->DisableMemPattern(options);
}

OrtStatus* trainer_open(const OrtEnv* env, const OrtSessionOptions* options, const char* folder,
                        const char* extension, Trainer** trainer) {
  *trainer = calloc(1, sizeof **trainer);
  if (*trainer == NULL) return failure("out of memory");
  OrtSessionOptions* own = NULL;
  OrtStatus* status = options != NULL ? ort()->CloneSessionOptions(options, &own)
                                      : ort()->CreateSessionOptions(&own);
  if (status == NULL) status = adapt(own);
  if (status == NULL) status = open_files(*trainer, env, own, folder, extension);
  ort()->ReleaseSessionOptions(own);
  if (status != NULL) {
    trainer_close(*trainer);
    *trainer = NULL;
  }
  return status;
}

void trainer_close(Trainer* trainer) {
  if (trainer == NULL) return;
  tensors_clear(&trainer->state.tensors);
  graph_close(&trainer->gradient);
  graph_close(&trainer->sum);
  graph_close(&trainer->update);
  graph_close(&trainer->eval);
  graph_close(&trainer->loss);
  free(trainer);
}

static OrtStatus* run_for_loss(Graph* graph, const Tensors* batch, double* loss) {
  OrtValue** const value = tensors_find(&graph->outputs, LOSS);
  if (value == NULL) return failure("the graph gives no loss");
  TRY(graph_run(graph, batch));
  Layout layout;
  void* data = NULL;
  TRY(layout_of(*value, &layout));
  TRY(ort()->GetTensorMutableData(*value, &data));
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

static OrtStatus* first_half(Graph* graph, const Tensors* batch, double* loss) {
  TRY(run_for_loss(graph, batch, loss));
  for (size_t i = 0; i < graph->outputs.count; ++i) {
    const char* const name = graph->outputs.names[i];
    if (after("next/", name) == NULL) TRY(about(name, check_finite(graph->outputs.values[i])));
  }
  return NULL;
}

static OrtStatus* apply(Graph* graph) {
  OrtStatus* status = graph_run(graph, &NO_BATCH);
  if (status == NULL) graph_swap(graph);
  graph_release(graph);
  return status;
}

static OrtStatus* second_half(Trainer* trainer, bool updates) {
  if (trainer->update.session == NULL) return NULL;
  int64_t* held_batches = NULL;
  TRY(state_held_batches(&trainer->state, &held_batches));
  if (*held_batches > 0) TRY(apply(&trainer->sum));
  if (updates) TRY(apply(&trainer->update));
  *held_batches = updates ? 0 : *held_batches + 1;
  state_replace_held(&trainer->state, !updates);
  return NULL;
}

static OrtStatus* learn(Trainer* trainer, const Tensors* batch, double* loss, bool updates) {
  Graph* const graph = &trainer->gradient;
  OrtStatus* status = first_half(graph, batch, loss);
  if (status == NULL) {
    graph_swap(graph);
    status = second_half(trainer, updates);
    if (status != NULL) graph_swap(graph);
  }
  graph_release(graph);
  return status;
}

OrtStatus* trainer_step(Trainer* trainer, const Tensors* batch, double* loss) {
  return learn(trainer, batch, loss, true);
}

OrtStatus* trainer_accumulate(Trainer* trainer, const Tensors* batch, double* loss) {
  if (trainer->sum.session == NULL) {
    return failure("a folder of format 1 cannot accumulate: export the step again");
  }
  return learn(trainer, batch, loss, false);
}

OrtStatus* trainer_evaluate(Trainer* trainer, const Tensors* batch, double* loss) {
  if (trainer->loss.session == NULL) {
    return failure(
        "the folder has no loss_model: it is of format 1, or the export's report said why the "
        "loss cannot be had in evaluation mode");
  }
  OrtStatus* status = run_for_loss(&trainer->loss, batch, loss);
  graph_release(&trainer->loss);
  return status;
}

OrtStatus* trainer_predict(Trainer* trainer, const Tensors* inputs, Tensors* outputs) {
  Tensors* const results = &trainer->eval.outputs;
  OrtStatus* status = graph_run(&trainer->eval, inputs);
  for (size_t i = 0; i < results->count && status == NULL; ++i) {
    status = tensors_add(outputs, results->names[i], results->values[i]);
    results->values[i] = NULL;
  }
  graph_release(&trainer->eval);
  return status;
}

OrtStatus* trainer_save(const Trainer* trainer, const char* checkpoint) {
  return npz_write(checkpoint, &trainer->state.tensors);
}

OrtStatus* trainer_load(Trainer* trainer, const char* checkpoint) {
  return state_load(&trainer->state, checkpoint);
}

OrtStatus* trainer_steps(const Trainer* trainer, int64_t* steps) {
  void* data = NULL;
  size_t count = 0;
  TRY(state_elements(&trainer->state, "optimizer/steps", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &data,
                     &count));
  *steps = *(int64_t*)data;
  return NULL;
}

OrtStatus* trainer_learning_rates(Trainer* trainer, double** rates, size_t* count) {
  void* data = NULL;
  TRY(state_elements(&trainer->state, "optimizer/learning_rates",
                     ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE, &data, count));
  *rates = data;
  return NULL;
}
