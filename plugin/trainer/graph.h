/* A session whose inputs come from the state, or else from a batch. It never writes over them. */
#pragma once

#include "state.h"

typedef struct {
  OrtSession* session; /* NULL if the folder has no such graph */
  Tensors inputs;      /* their names; the values are lent for the length of a run */
  OrtValue*** sources; /* for each input, its place in the state, or NULL */
  Tensors outputs;     /* their names, and a run's results */
  OrtValue*** targets; /* for each output NAME or next/NAME, the place of NAME, or NULL */
} Graph;

/* The graph starts as {0}, and needs graph_close even if this fails. It keeps pointers into the
 * state. */
OrtStatus* graph_open(Graph* graph, const OrtEnv* env, const OrtSessionOptions* options,
                      const char* path, const State* state);

/* Fills graph->outputs, which need graph_release even if this fails. The batch may hold tensors
 * that the graph does not read. */
OrtStatus* graph_run(Graph* graph, const Tensors* batch);

/* Puts the results in their places in the state. A second call undoes the first. */
void graph_swap(Graph* graph);

void graph_release(Graph* graph);
void graph_close(Graph* graph);
