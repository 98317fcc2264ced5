/* Opens a model as an app may: it has a RegisterCustomOps of its own, has ONNX Runtime look our
 * function up by name, and closes its session only at exit. */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

static const OrtApi* ort;
static OrtSession* session;

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* api_base) {
  (void)options;
  (void)api_base;
  puts("the other library");
  return NULL;
}

static void check(OrtStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  _Exit(1);
}

static void close_session(void) {
  ort->ReleaseSession(session);
  puts("closed");
}

int main(int argc, char** argv) {
  OrtEnv* env = NULL;
  OrtSessionOptions* options = NULL;
  ort = OrtGetApiBase()->GetApi(18);
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "app", &env));
  check(ort->CreateSessionOptions(&options));
  atexit(close_session); /* Before our statics exist, so it runs after their destructors. */
  for (int i = 2; i < argc; ++i) check(ort->RegisterCustomOpsUsingFunction(options, argv[i]));
  check(ort->CreateSession(env, argv[1], options, &session));
  return 0;
}
