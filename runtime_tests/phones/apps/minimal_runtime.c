/* Makes a full ONNX Runtime choose kernels as a minimal build does. That ignores the types of
 * custom operators, so one operator gets every node that has its name. Here it is the last one
 * added. */
#include <l2norm_ort.h>
#include <onnxruntime_c_api.h>
#include <string.h>

static const OrtApi* runtime;
static OrtApi changed;
static OrtCustomOp original;
static const OrtCustomOp* added[64];
static int count;

static OrtStatus* create_kernel(const OrtCustomOp* op, const OrtApi* api, const OrtKernelInfo* info,
                                void** kernel) {
  int last = count - 1;
  while (strcmp(added[last]->GetName(added[last]), op->GetName(op)) != 0) --last;
  return original.CreateKernelV2(added[last], api, info, kernel);
}

static OrtStatus* add(OrtCustomOpDomain* domain, const OrtCustomOp* op) {
  if (count == 0) original = *op;
  added[count++] = op;
  ((OrtCustomOp*)op)->CreateKernelV2 = create_kernel;
  return runtime->CustomOpDomain_Add(domain, op);
}

static const OrtApi* get_api(uint32_t version) {
  (void)version;
  return &changed;
}

OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* api_base) {
  const OrtApiBase changed_base = {.GetApi = get_api};
  runtime = api_base->GetApi(ORT_API_VERSION);
  changed = *runtime;
  changed.CustomOpDomain_Add = add;
  return l2norm_ort_register(options, &changed_base);
}
