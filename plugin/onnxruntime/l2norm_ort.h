/* Registers our CPU kernels with ONNX Runtime, in an app that links to libl2norm_ort_static or to
 * libl2norm_ort. This header needs none of ONNX Runtime's, so Swift's bridging header can take it.
 */
#ifndef L2NORM_ORT_H_
#define L2NORM_ORT_H_

#ifdef __cplusplus
extern "C" {
#endif

struct OrtApiBase;
struct OrtSessionOptions;
struct OrtStatus;

/* Adds the kernels to the options, unless they are there already. `api_base` is OrtGetApiBase().
 * Returns NULL on success, or a status that the caller releases.
 *
 * This is RegisterCustomOps under a name of its own: an app can link only one function of that
 * name, and ONNX Runtime Extensions has one. */
struct OrtStatus* l2norm_ort_register(struct OrtSessionOptions* options,
                                      const struct OrtApiBase* api_base);

/* By default, a float16 node runs in float32 on the CPU, as ONNX Runtime's own operators do. If
 * `use` is not 0, sessions that this thread creates from now on get the float16 kernels instead.
 * Those are faster on a model's own inputs, but round what other nodes compute to float16. */
void l2norm_ort_use_float16_kernels(int use);

#ifdef __cplusplus
}
#endif

#endif /* L2NORM_ORT_H_ */
