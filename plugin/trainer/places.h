/* Small helpers for the names in a list of tensors, and for the places that hold its values. */
#pragma once

#include <string.h>

#include "runtime.h"

/* The rest of the name, or NULL if it does not start with the prefix. */
static inline const char* after(const char* prefix, const char* name) {
  const size_t length = strlen(prefix);
  return strncmp(name, prefix, length) == 0 ? name + length : NULL;
}

static inline void swap(OrtValue** first, OrtValue** second) {
  OrtValue* const value = *first;
  *first = *second;
  *second = value;
}

static inline void release(OrtValue** place) {
  ort()->ReleaseValue(*place);
  *place = NULL;
}
