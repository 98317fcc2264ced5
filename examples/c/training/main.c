/* A command line around trainer.h, which shows each of its calls. An app replaces this file. */
#include <errno.h>
#include <getopt.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "npz.h"
#include "trainer.h"

static const char USAGE[] =
    "usage: on_device [OPTIONS] train FOLDER CHECKPOINT BATCH.npz...\n"
    "       on_device [OPTIONS] evaluate FOLDER CHECKPOINT BATCH.npz...\n"
    "       on_device [OPTIONS] predict FOLDER CHECKPOINT INPUTS.npz OUTPUTS.npz\n"
    "\n"
    "train resumes from CHECKPOINT if that exists, takes one step for each batch, and saves.\n"
    "\n"
    "  --accumulate N  take one step for every N batches\n"
    "  --library PATH  use the kernels in this libl2norm_ort\n"
    "  --ort           read the folder's .ort files, not its .onnx files\n"
    "  --rate NUMBER   set every learning rate\n";

typedef struct {
  const char* library;
  const char* extension;
  double rate; /* NAN keeps the checkpoint's */
  long group;  /* the number of batches for each step */
  const char* command;
  const char* folder;
  const char* checkpoint;
  char** files; /* ends with NULL */
} Arguments;

static bool parse(int argc, char** argv, Arguments* arguments) {
  static const struct option OPTIONS[] = {{"accumulate", required_argument, NULL, 'a'},
                                          {"library", required_argument, NULL, 'l'},
                                          {"ort", no_argument, NULL, 'o'},
                                          {"rate", required_argument, NULL, 'r'},
                                          {0}};
  *arguments = (Arguments){.extension = "onnx", .rate = NAN, .group = 1};
  for (int option; (option = getopt_long(argc, argv, "", OPTIONS, NULL)) != -1;) {
    char* end = NULL;
    if (option == 'a') {
      arguments->group = strtol(optarg, &end, 10);
      if (*end || arguments->group < 1) return false;
    } else if (option == 'l') {
      arguments->library = optarg;
    } else if (option == 'o') {
      arguments->extension = "ort";
    } else if (option == 'r') {
      arguments->rate = strtod(optarg, &end);
      if (end == optarg || *end || !isfinite(arguments->rate) || arguments->rate < 0) return false;
    } else {
      return false;
    }
  }
  const int count = argc - optind;
  if (count < 4) return false;
  const char* const command = arguments->command = argv[optind];
  arguments->folder = argv[optind + 1];
  arguments->checkpoint = argv[optind + 2];
  arguments->files = argv + optind + 3;
  if (strcmp(command, "predict") == 0) return count == 5;
  return strcmp(command, "train") == 0 || strcmp(command, "evaluate") == 0;
}

/* Prints and frees an error. Returns whether there was one. */
static bool report(OrtStatus* status) {
  if (status == NULL) return false;
  fprintf(stderr, "%s\n", ort()->GetErrorMessage(status));
  ort()->ReleaseStatus(status);
  return true;
}

typedef OrtStatus* (*Use)(Trainer* trainer, const Tensors* batch, double* loss);

static OrtStatus* print_loss(Trainer* trainer, Use use, const char* path) {
  Tensors batch = {0};
  double loss = 0;
  int64_t steps = 0;
  TRY(npz_read(path, &batch));
  OrtStatus* status = use(trainer, &batch, &loss);
  tensors_clear(&batch);
  TRY(about(path, status));
  TRY(trainer_steps(trainer, &steps));
  printf("step %" PRId64 " loss %.17g\n", steps, loss);
  return NULL;
}

static OrtStatus* train(Trainer* trainer, const Arguments* arguments) {
  const bool is_first_run = access(arguments->checkpoint, F_OK) != 0 && errno == ENOENT;
  if (!is_first_run) TRY(trainer_load(trainer, arguments->checkpoint));
  if (!isnan(arguments->rate)) {
    double* rates = NULL;
    size_t count = 0;
    TRY(trainer_learning_rates(trainer, &rates, &count));
    for (size_t i = 0; i < count; ++i) rates[i] = arguments->rate;
  }
  /* A failed step changes nothing, so training goes on with the next batch. */
  int skipped = 0;
  long held = 0;
  for (char** path = arguments->files; *path != NULL; ++path) {
    const bool updates = held + 1 == arguments->group || path[1] == NULL;
    if (report(print_loss(trainer, updates ? trainer_step : trainer_accumulate, *path))) {
      ++skipped;
    } else {
      held = updates ? 0 : held + 1;
    }
  }
  TRY(trainer_save(trainer, arguments->checkpoint));
  return skipped == 0 ? NULL : failure("saved, but skipped %d of the batches", skipped);
}

static OrtStatus* evaluate(Trainer* trainer, const Arguments* arguments) {
  for (char** path = arguments->files; *path != NULL; ++path) {
    TRY(print_loss(trainer, trainer_evaluate, *path));
  }
  return NULL;
}

/* Judged by its contents, since a file has many paths. */
static bool is_checkpoint_or_batch(const char* path) {
  Tensors found = {0};
  ort()->ReleaseStatus(npz_read(path, &found));
  const bool is_one =
      tensors_find(&found, "l2norm_state_version") || tensors_find(&found, "input_0");
  tensors_clear(&found);
  return is_one;
}

static OrtStatus* predict(Trainer* trainer, const Arguments* arguments) {
  Tensors inputs = {0}, outputs = {0};
  if (is_checkpoint_or_batch(arguments->files[1])) {
    return failure("%s: the outputs would overwrite a checkpoint or a batch", arguments->files[1]);
  }
  TRY(npz_read(arguments->files[0], &inputs));
  OrtStatus* status = about(arguments->files[0], trainer_predict(trainer, &inputs, &outputs));
  if (status == NULL) status = npz_write(arguments->files[1], &outputs);
  tensors_clear(&inputs);
  tensors_clear(&outputs);
  return status;
}

/* What must be released at the end, whichever call fails. */
typedef struct {
  OrtEnv* env;
  OrtSessionOptions* options;
  Trainer* trainer;
} App;

static OrtStatus* run(App* app, const Arguments* arguments) {
  /* Errors come back as a status, so the log need not repeat them. */
  TRY(ort()->CreateEnv(ORT_LOGGING_LEVEL_FATAL, "on_device", &app->env));
  TRY(ort()->CreateSessionOptions(&app->options));
  if (arguments->library != NULL) {
    TRY(ort()->RegisterCustomOpsLibrary_V2(app->options, arguments->library));
  }
  TRY(trainer_open(app->env, app->options, arguments->folder, arguments->extension, &app->trainer));
  if (strcmp(arguments->command, "train") == 0) return train(app->trainer, arguments);
  TRY(trainer_load(app->trainer, arguments->checkpoint));
  if (strcmp(arguments->command, "evaluate") == 0) return evaluate(app->trainer, arguments);
  return predict(app->trainer, arguments);
}

int main(int argc, char** argv) {
  Arguments arguments;
  if (!parse(argc, argv, &arguments)) {
    fputs(USAGE, stderr);
    return 2;
  }
  if (ort() == NULL) {
    fputs("this needs ONNX Runtime 1.19.2 or later\n", stderr);
    return 1;
  }
  App app = {0};
  const bool failed = report(run(&app, &arguments));
  trainer_close(app.trainer);
  ort()->ReleaseSessionOptions(app.options);
  ort()->ReleaseEnv(app.env);
  return failed;
}
