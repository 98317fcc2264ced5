/* ONNX Runtime's API, and errors.
 *
 * As in ONNX Runtime, a function that can fail returns an OrtStatus, which is NULL on success. The
 * caller reads it with GetErrorMessage and frees it with ReleaseStatus. */
#pragma once

#include <onnxruntime_c_api.h>

#ifdef __cplusplus
extern "C" {
#endif

/* NULL if the ONNX Runtime that is loaded is older than 1.19. */
const OrtApi* ort(void);

OrtStatus* failure(const char* format, ...) __attribute__((format(printf, 1, 2), returns_nonnull));

/* The same error, with "subject: " before its message. Success stays success. */
OrtStatus* about(const char* subject, OrtStatus* status);

#define TRY(call)                      \
  do {                                 \
    OrtStatus* failed = (call);        \
    if (failed != NULL) return failed; \
  } while (0)

#ifdef __cplusplus
}
#endif
