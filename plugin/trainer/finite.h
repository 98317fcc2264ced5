/* The test that a batch must pass before it may change the state. */
#pragma once

#include "runtime.h"

/* Fails if a float32 or float64 tensor holds a NaN or an infinity. */
OrtStatus* check_finite(OrtValue* value);
