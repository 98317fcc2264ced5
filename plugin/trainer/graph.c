#include "graph.h"

#include <inttypes.h>
#include <stdlib.h>

#include "places.h"

typedef OrtStatus* (*NameGetter)(const OrtSession*, size_t, OrtAllocator*, char**);

static OrtStatus* list_names(const OrtSession* session, size_t count, NameGetter get_name,
                             Tensors* list) {
  OrtAllocator* allocator = NULL;
  TRY(ort()->GetAllocatorWithDefaultOptions(&allocator));
  for (size_t i = 0; i < count; ++i) {
    char* name = NULL;
    TRY(get_name(session, i, allocator, &name));
    OrtStatus* status = tensors_add(list, name, NULL);
    allocator->Free(allocator, name);
    TRY(status);
  }
  return NULL;
}

static OrtStatus* find_places(const Tensors* list, const State* state, OrtValue**** places) {
  *places = calloc(list->count + 1, sizeof **places);
  if (*places == NULL) return failure("out of memory");
  for (size_t i = 0; i < list->count; ++i) {
    const char* const replaced = after("next/", list->names[i]);
    (*places)[i] = state_find(state, replaced != NULL ? replaced : list->names[i]);
    if (replaced != NULL && (*places)[i] == NULL) {
      return failure("the initial state lacks its '%s'", replaced);
    }
  }
  return NULL;
}

/* An .ort file has its own copy of the frozen weights, and may be left from an earlier export. */
static OrtStatus* check_fingerprint(const OrtSession* session, uint64_t fingerprint) {
  OrtAllocator* allocator = NULL;
  OrtModelMetadata* metadata = NULL;
  char* digits = NULL;
  TRY(ort()->GetAllocatorWithDefaultOptions(&allocator));
  TRY(ort()->SessionGetModelMetadata(session, &metadata));
  OrtStatus* status = ort()->ModelMetadataLookupCustomMetadataMap(metadata, allocator,
                                                                  "l2norm_fingerprint", &digits);
  ort()->ReleaseModelMetadata(metadata);
  if (digits == NULL) return status;
  const bool fits = strtoull(digits, NULL, 16) == fingerprint;
  allocator->Free(allocator, digits);
  return fits ? NULL : failure("it is from another export than the initial state");
}

OrtStatus* graph_open(Graph* graph, const OrtEnv* env, const OrtSessionOptions* options,
                      const char* path, const State* state) {
  size_t inputs = 0, outputs = 0;
  TRY(ort()->CreateSession(env, path, options, &graph->session));
  TRY(about(path, check_fingerprint(graph->session, state->fingerprint)));
  TRY(ort()->SessionGetInputCount(graph->session, &inputs));
  TRY(ort()->SessionGetOutputCount(graph->session, &outputs));
  TRY(list_names(graph->session, inputs, ort()->SessionGetInputName, &graph->inputs));
  TRY(list_names(graph->session, outputs, ort()->SessionGetOutputName, &graph->outputs));
  TRY(find_places(&graph->inputs, state, &graph->sources));
  return about(path, find_places(&graph->outputs, state, &graph->targets));
}

/* ONNX Runtime checks types and fixed sizes. It does not check that sizes of one name agree, and
 * would broadcast one target over a whole batch. `seen` holds the size for each name so far. */
static OrtStatus* check_sizes(const OrtTypeInfo* declared, const OrtValue* value, Tensors* seen) {
  const OrtTensorTypeAndShapeInfo* info = NULL;
  const char* names[MAX_RANK];
  Layout expected, given;
  TRY(ort()->CastTypeInfoToTensorInfo(declared, &info));
  TRY(layout_from(info, &expected));
  TRY(layout_of(value, &given));
  if (given.rank != expected.rank) {
    return failure("it must have %zu axes, and has %zu", expected.rank, given.rank);
  }
  TRY(ort()->GetSymbolicDimensions(info, names, expected.rank));
  for (size_t axis = 0; axis < given.rank; ++axis) {
    if (names[axis][0] == '\0') continue;
    OrtValue** known = tensors_find(seen, names[axis]);
    void* size = NULL;
    if (known != NULL) {
      TRY(ort()->GetTensorMutableData(*known, &size));
    } else {
      const Layout one_integer = {.type = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64};
      TRY(tensors_create(seen, names[axis], &one_integer, &size));
      *(int64_t*)size = given.sizes[axis];
    }
    if (*(int64_t*)size != given.sizes[axis]) {
      return failure("its size '%s' is %" PRId64 ", and elsewhere in the batch it is %" PRId64,
                     names[axis], given.sizes[axis], *(int64_t*)size);
    }
  }
  return NULL;
}

static OrtStatus* lend_input(Graph* graph, size_t index, const Tensors* batch, Tensors* sizes) {
  if (graph->sources[index] != NULL) {
    graph->inputs.values[index] = *graph->sources[index];
    return *graph->sources[index] != NULL ? NULL : failure("the state lacks it");
  }
  OrtValue** given = tensors_find(batch, graph->inputs.names[index]);
  if (given == NULL) return failure("the batch has no tensor of this name");
  graph->inputs.values[index] = *given;
  OrtTypeInfo* declared = NULL;
  TRY(ort()->SessionGetInputTypeInfo(graph->session, index, &declared));
  OrtStatus* status = check_sizes(declared, *given, sizes);
  ort()->ReleaseTypeInfo(declared);
  return status;
}

OrtStatus* graph_run(Graph* graph, const Tensors* batch) {
  Tensors* const inputs = &graph->inputs;
  Tensors* const outputs = &graph->outputs;
  Tensors sizes = {0};
  OrtStatus* status = NULL;
  for (size_t i = 0; i < inputs->count && status == NULL; ++i) {
    status = about(inputs->names[i], lend_input(graph, i, batch, &sizes));
  }
  tensors_clear(&sizes);
  if (status == NULL) {
    status = ort()->Run(graph->session, NULL, (const char* const*)inputs->names,
                        (const OrtValue* const*)inputs->values, inputs->count,
                        (const char* const*)outputs->names, outputs->count, outputs->values);
  }
  for (size_t i = 0; i < inputs->count; ++i) inputs->values[i] = NULL;
  return status;
}

void graph_swap(Graph* graph) {
  for (size_t i = 0; i < graph->outputs.count; ++i) {
    if (graph->targets[i] != NULL) swap(graph->targets[i], &graph->outputs.values[i]);
  }
}

void graph_release(Graph* graph) {
  for (size_t i = 0; i < graph->outputs.count; ++i) release(&graph->outputs.values[i]);
}

void graph_close(Graph* graph) {
  tensors_clear(&graph->inputs);
  tensors_clear(&graph->outputs);
  free(graph->sources);
  free(graph->targets);
  ort()->ReleaseSession(graph->session);
  *graph = (Graph){0};
}
