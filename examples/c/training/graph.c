#include "graph.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "state.h"

typedef OrtStatus* (*NameGetter)(const OrtSession*, size_t, OrtAllocator*, char**);

static OrtStatus* list_names(const OrtSession* session, size_t count, NameGetter get_name,
                             bool (*is_wanted)(const char*), Tensors* list) {
  OrtAllocator* allocator = NULL;
  TRY(ort()->GetAllocatorWithDefaultOptions(&allocator));
  for (size_t i = 0; i < count; ++i) {
    char* name = NULL;
    TRY(get_name(session, i, allocator, &name));
    OrtStatus* status = is_wanted == NULL || is_wanted(name) ? tensors_add(list, name, NULL) : NULL;
    allocator->Free(allocator, name);
    TRY(status);
  }
  return NULL;
}

OrtStatus* graph_open(Graph* graph, const OrtEnv* env, const OrtSessionOptions* options,
                      const char* path, const Tensors* state, bool (*is_wanted)(const char* name)) {
  size_t inputs = 0, outputs = 0;
  TRY(ort()->CreateSession(env, path, options, &graph->session));
  TRY(ort()->SessionGetInputCount(graph->session, &inputs));
  TRY(ort()->SessionGetOutputCount(graph->session, &outputs));
  TRY(list_names(graph->session, inputs, ort()->SessionGetInputName, NULL, &graph->inputs));
  TRY(list_names(graph->session, outputs, ort()->SessionGetOutputName, is_wanted, &graph->outputs));
  graph->sources = calloc(inputs + 1, sizeof *graph->sources);
  if (graph->sources == NULL) return failure("out of memory");
  for (size_t i = 0; i < inputs; ++i) graph->sources[i] = state_find(state, graph->inputs.names[i]);
  return NULL;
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
    return NULL;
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

OrtStatus* graph_has_metadata(const Graph* graph, const char* key, bool* has_it) {
  OrtAllocator* allocator = NULL;
  OrtModelMetadata* metadata = NULL;
  char* value = NULL;
  TRY(ort()->GetAllocatorWithDefaultOptions(&allocator));
  TRY(ort()->SessionGetModelMetadata(graph->session, &metadata));
  OrtStatus* status = ort()->ModelMetadataLookupCustomMetadataMap(metadata, allocator, key, &value);
  ort()->ReleaseModelMetadata(metadata);
  *has_it = value != NULL;
  if (value != NULL) allocator->Free(allocator, value);
  return status;
}

void graph_close(Graph* graph) {
  tensors_clear(&graph->inputs);
  tensors_clear(&graph->outputs);
  free(graph->sources);
  ort()->ReleaseSession(graph->session);
  *graph = (Graph){0};
}
