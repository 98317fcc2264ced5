#include "state.h"

#include <stdio.h>
#include <string.h>

#include "checksum.h"
#include "npy.h"
#include "npz.h"
#include "places.h"
#include "zip.h"

static const int64_t VERSION = 2;
static const char PREFIX[] = "state/";
static const char HELD_BATCHES[] = "step/held_batches";
static const char FOREIGN[] = "it is from another model or optimizer";

static OrtStatus* read_number(const State* state, const char* name, ONNXTensorElementDataType type,
                              void* number) {
  OrtValue** value = tensors_find(&state->tensors, name);
  Layout layout = {0};
  if (value != NULL) TRY(layout_of(*value, &layout));
  if (layout.type != type || layout.rank != 0) {
    return failure("it is damaged, or not a state saved by l2norm");
  }
  void* data = NULL;
  TRY(ort()->GetTensorMutableData(*value, &data));
  memcpy(number, data, sizeof(int64_t));
  return NULL;
}

static OrtStatus* read_format(State* state) {
  TRY(read_number(state, "l2norm_state_version", ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64,
                  &state->version));
  if (state->version > VERSION) return failure("its format is newer than this program");
  if (state->version < 2) return NULL;
  return read_number(state, "l2norm_fingerprint", ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT64,
                     &state->fingerprint);
}

static OrtStatus* read_file(State* state, const char* path) {
  TRY(npz_read(path, &state->tensors));
  state->first_gradient = state->tensors.count;
  return about(path, read_format(state));
}

OrtStatus* state_open(State* state, const char* path) {
  TRY(read_file(state, path));
  for (size_t i = 0; i < state->first_gradient && state->version > 1; ++i) {
    const char* const name = after(PREFIX, state->tensors.names[i]);
    if (name == NULL || after("optimizer/", name) != NULL) continue;
    char place[MAX_NAME + sizeof "gradient/"];
    snprintf(place, sizeof place, "%sgradient/%s", PREFIX, name);
    TRY(tensors_add(&state->tensors, place, NULL));
    snprintf(place, sizeof place, "%sheld/%s", PREFIX, name);
    TRY(tensors_add(&state->tensors, place, NULL));
  }
  return NULL;
}

OrtValue** state_find(const State* state, const char* name) {
  for (size_t i = 0; i < state->tensors.count; ++i) {
    const char* own = after(PREFIX, state->tensors.names[i]);
    if (own != NULL && strcmp(own, name) == 0) return &state->tensors.values[i];
  }
  return NULL;
}

OrtStatus* state_elements(const State* state, const char* name, ONNXTensorElementDataType type,
                          void** data, size_t* count) {
  OrtValue** value = state_find(state, name);
  Layout layout = {0};
  if (value != NULL) TRY(layout_of(*value, &layout));
  *count = layout.rank == 0 ? 1 : (size_t)layout.sizes[0];
  if (layout.type != type || layout.rank > 1 || *count == 0) {
    return failure("the state has no usable '%s'", name);
  }
  return ort()->GetTensorMutableData(*value, data);
}

OrtStatus* state_held_batches(const State* state, int64_t** count) {
  void* data = NULL;
  size_t one = 0;
  TRY(state_elements(state, HELD_BATCHES, ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, &data, &one));
  *count = data;
  return NULL;
}

void state_replace_held(State* state, bool holds_new) {
  for (size_t i = state->first_gradient; i < state->tensors.count; i += 2) {
    OrtValue **const gradient = &state->tensors.values[i], **const held = gradient + 1;
    release(held);
    if (holds_new) swap(gradient, held);
    release(gradient);
  }
}

static OrtStatus* add_to_fingerprint(const char* name, OrtValue* weight, uint64_t* fingerprint) {
  Layout layout;
  NpyHeader header;
  void* data = NULL;
  TRY(layout_of(weight, &layout));
  TRY(npy_make_header(&layout, &header));
  TRY(ort()->GetTensorMutableData(weight, &data));
  const uint64_t of_name = checksum(0, name, strlen(name));
  const uint64_t of_elements = checksum(0, data, header.data_size);
  *fingerprint += (of_name + 1) * (of_elements + 1);
  return NULL;
}

/* A checkpoint of format 1 has no fingerprint. It holds the frozen weights, some with idle slots
 * that are named optimizer/SLOT/WEIGHT. */
static OrtStatus* take_for_frozen(const State* state, State* other, const char* name,
                                  OrtValue* value) {
  const char* const slot = after("optimizer/", name);
  if (other->version < 2 && state->fingerprint != 0) {
    if (slot == NULL) return add_to_fingerprint(name, value, &other->fingerprint);
    const char* const slash = strchr(slot, '/');
    if (slash != NULL && state_find(state, slash + 1) == NULL) return NULL;
  }
  return failure("%s: it also has '%s%s'", FOREIGN, PREFIX, name);
}

static OrtStatus* check_tensor(const State* state, State* other, const char* name,
                               OrtValue* value) {
  const char* const weight = state->version > 1 ? after("held/", name) : NULL;
  OrtValue** const like = state_find(state, weight != NULL ? weight : name);
  if (like == NULL || *like == NULL) return take_for_frozen(state, other, name, value);
  Layout ours, theirs;
  TRY(layout_of(*like, &ours));
  TRY(layout_of(value, &theirs));
  if (layouts_equal(&ours, &theirs)) return NULL;
  return failure("%s: its '%s%s' has another type or shape", FOREIGN, PREFIX, name);
}

static OrtStatus* check_same_model(const State* state, State* other) {
  for (size_t i = 0; i < state->first_gradient; ++i) {
    const char* const name = after(PREFIX, state->tensors.names[i]);
    if (name != NULL && strcmp(name, HELD_BATCHES) != 0 && state_find(other, name) == NULL) {
      return failure("%s: it lacks '%s%s'", FOREIGN, PREFIX, name);
    }
  }
  for (size_t i = 0; i < other->tensors.count; ++i) {
    const char* const name = after(PREFIX, other->tensors.names[i]);
    if (name != NULL) TRY(check_tensor(state, other, name, other->tensors.values[i]));
  }
  if (other->fingerprint == state->fingerprint) return NULL;
  return failure("it is from another model: its frozen weights differ");
}

static OrtStatus* take_values(State* state, State* other) {
  TRY(check_same_model(state, other));
  int64_t* held_batches = NULL;
  if (state->version > 1) TRY(state_held_batches(state, &held_batches));
  if (held_batches != NULL) *held_batches = 0;
  state_replace_held(state, false);
  for (size_t i = 0; i < other->tensors.count; ++i) {
    const char* const name = after(PREFIX, other->tensors.names[i]);
    OrtValue** const place = name != NULL ? state_find(state, name) : NULL;
    if (place != NULL) swap(place, &other->tensors.values[i]);
  }
  return NULL;
}

OrtStatus* state_load(State* state, const char* path) {
  State other = {0};
  OrtStatus* status = read_file(&other, path);
  if (status == NULL) status = about(path, take_values(state, &other));
  tensors_clear(&other.tensors);
  return status;
}
