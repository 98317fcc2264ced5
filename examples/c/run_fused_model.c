/* Runs a fused model in ONNX Runtime, with our kernel and without Python.
 * The model has a float32 input "x" of shape [batch, 2], and an output "y". */
#include <onnxruntime_c_api.h>
#include <stdio.h>
#include <stdlib.h>

#ifndef L2NORM_LIBRARY
#include <l2norm_ort.h>
#endif

static const OrtApi* ort;

static void check(OrtStatus* status) {
  if (status == NULL) return;
  fprintf(stderr, "%s\n", ort->GetErrorMessage(status));
  exit(1);
}

int main(int argc, char** argv) {
  ort = OrtGetApiBase()->GetApi(18);
  if (argc != 2 || ort == NULL) {
    fprintf(stderr, "usage: run_fused_model MODEL.onnx (with ONNX Runtime 1.19.2 or later)\n");
    return 2;
  }
  OrtEnv* env = NULL;
  OrtSessionOptions* options = NULL;
  OrtSession* session = NULL;
  check(ort->CreateEnv(ORT_LOGGING_LEVEL_WARNING, "example", &env));
  check(ort->CreateSessionOptions(&options));
  /* The only line that differs from running any other model. */
#ifdef L2NORM_LIBRARY
  check(ort->RegisterCustomOpsLibrary_V2(options, L2NORM_LIBRARY));
#else /* The kernels are linked into this program. */
  check(l2norm_ort_register(options, OrtGetApiBase()));
#endif
  check(ort->CreateSession(env, argv[1], options, &session));

  float x[4] = {3e30F, 4e30F, 0, 0};
  const int64_t shape[2] = {2, 2};
  const char* input_name = "x";
  const char* output_name = "y";
  OrtMemoryInfo* memory = NULL;
  OrtValue* input = NULL;
  OrtValue* output = NULL;
  float* y = NULL;
  check(ort->CreateCpuMemoryInfo(OrtArenaAllocator, OrtMemTypeDefault, &memory));
  check(ort->CreateTensorWithDataAsOrtValue(memory, x, sizeof x, shape, 2,
                                            ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, &input));
  check(ort->Run(session, NULL, &input_name, (const OrtValue* const*)&input, 1, &output_name, 1,
                 &output));
  check(ort->GetTensorMutableData(output, (void**)&y));
  printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);

  ort->ReleaseValue(output);
  ort->ReleaseValue(input);
  ort->ReleaseMemoryInfo(memory);
  ort->ReleaseSession(session);
  ort->ReleaseSessionOptions(options);
  ort->ReleaseEnv(env);
  return 0;
}
