/* Trains what l2norm.training.export_step wrote. It is the C twin of l2norm.training.Trainer.
 *
 * A batch holds the tensors input_0, input_1, ... and target_0, ... A call that fails leaves the
 * state as it was. Use a trainer on one thread at a time. */
#pragma once

#include "tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct Trainer Trainer;

/* `extension` is "onnx" or "ort". The environment must outlive the trainer. To use l2norm's
 * kernels, register its library in the options first. */
OrtStatus* trainer_open(const OrtEnv* env, const OrtSessionOptions* options, const char* folder,
                        const char* extension, Trainer** trainer);
void trainer_close(Trainer* trainer);

/* One update, with the mean of this batch's gradients and those that are held. `loss` is that
 * before the update. A loss or a gradient that is not finite is an error. */
OrtStatus* trainer_step(Trainer* trainer, const Tensors* batch, double* loss);

/* Gives the batch's loss, and holds its gradients for the next step. A checkpoint keeps them. */
OrtStatus* trainer_accumulate(Trainer* trainer, const Tensors* batch, double* loss);

/* Gives the batch's loss in evaluation mode, and changes nothing. */
OrtStatus* trainer_evaluate(Trainer* trainer, const Tensors* batch, double* loss);

/* Adds the model's outputs in evaluation mode to a list, as output_0, output_1, ... */
OrtStatus* trainer_predict(Trainer* trainer, const Tensors* inputs, Tensors* outputs);

OrtStatus* trainer_save(const Trainer* trainer, const char* checkpoint);
OrtStatus* trainer_load(Trainer* trainer, const char* checkpoint);

/* How many updates have been made since the export. */
OrtStatus* trainer_steps(const Trainer* trainer, int64_t* steps);

/* One rate for each parameter group. The caller may change them until the next step or load. */
OrtStatus* trainer_learning_rates(Trainer* trainer, double** rates, size_t* count);

#ifdef __cplusplus
}
#endif
