#include "runtime.h"

#include <stdarg.h>
#include <stdio.h>

const OrtApi* ort(void) { return OrtGetApiBase()->GetApi(19); }

OrtStatus* failure(const char* format, ...) {
  char message[4096];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return ort()->CreateStatus(ORT_FAIL, message);
}

OrtStatus* about(const char* subject, OrtStatus* status) {
  if (status == NULL) return NULL;
  OrtStatus* longer = failure("%s: %s", subject, ort()->GetErrorMessage(status));
  ort()->ReleaseStatus(status);
  return longer;
}
