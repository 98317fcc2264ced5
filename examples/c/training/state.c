#include "state.h"

#include <string.h>

#include "npz.h"

static const char PREFIX[] = "state/";
static const int64_t VERSION = 1;

static OrtStatus* check_version(const Tensors* state) {
  const Layout one_integer = {.type = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64};
  OrtValue** version = tensors_find(state, "l2norm_state_version");
  Layout layout = {0};
  if (version != NULL) TRY(layout_of(*version, &layout));
  if (!layouts_equal(&layout, &one_integer)) {
    return failure("it is damaged, or not a state saved by l2norm");
  }
  void* number = NULL;
  TRY(ort()->GetTensorMutableData(*version, &number));
  return *(int64_t*)number > VERSION ? failure("its format is newer than this program") : NULL;
}

OrtStatus* state_read(const char* path, Tensors* state) {
  TRY(npz_read(path, state));
  OrtStatus* status = check_version(state);
  if (status != NULL) tensors_clear(state);
  return about(path, status);
}

OrtValue** state_find(const Tensors* state, const char* name) {
  const size_t length = sizeof PREFIX - 1;
  for (size_t i = 0; i < state->count; ++i) {
    const char* own = state->names[i];
    if (!strncmp(own, PREFIX, length) && !strcmp(own + length, name)) return &state->values[i];
  }
  return NULL;
}

static OrtStatus* check_same_model(const Tensors* state, const Tensors* other) {
  static const char FOREIGN[] = "it is from another model or optimizer";
  for (size_t i = 0; i < state->count; ++i) {
    const char* name = state->names[i];
    OrtValue** found = tensors_find(other, name);
    if (found == NULL) return failure("%s: it lacks '%s'", FOREIGN, name);
    Layout ours, theirs;
    TRY(layout_of(state->values[i], &ours));
    TRY(layout_of(*found, &theirs));
    if (!layouts_equal(&ours, &theirs)) {
      return failure("%s: its '%s' has another type or shape", FOREIGN, name);
    }
  }
  return other->count > state->count ? failure("%s: it has more tensors", FOREIGN) : NULL;
}

OrtStatus* state_load(Tensors* state, const char* path) {
  Tensors loaded = {0};
  TRY(state_read(path, &loaded));
  OrtStatus* status = check_same_model(state, &loaded);
  /* The graphs point at the places in the list, so those stay and only their values change. */
  for (size_t i = 0; i < state->count && status == NULL; ++i) {
    OrtValue** place = tensors_find(&loaded, state->names[i]);
    OrtValue* earlier = state->values[i];
    state->values[i] = *place;
    *place = earlier;
  }
  tensors_clear(&loaded);
  return about(path, status);
}
