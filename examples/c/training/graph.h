/* A session whose inputs come from the state, or else from a batch. */
#pragma once

#include "tensors.h"

typedef struct {
  OrtSession* session;
  Tensors inputs;      /* their names; the values are lent for the length of a run */
  OrtValue*** sources; /* for each input, its place in the state, or NULL */
  Tensors outputs;     /* the names of those that a run computes, and its results */
} Graph;

/* The graph starts as {0}, and needs graph_close even if this fails. It keeps pointers into the
 * state. Runs compute the outputs whose name passes `is_wanted`, or all if that is NULL. */
OrtStatus* graph_open(Graph* graph, const OrtEnv* env, const OrtSessionOptions* options,
                      const char* path, const Tensors* state, bool (*is_wanted)(const char* name));

/* Writes into the values in graph->outputs, and creates those that are NULL. The caller then takes
 * them out. The batch may hold tensors that the graph does not read. */
OrtStatus* graph_run(Graph* graph, const Tensors* batch);

OrtStatus* graph_has_metadata(const Graph* graph, const char* key, bool* has_it);

void graph_close(Graph* graph);
