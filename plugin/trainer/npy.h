/* The header of NumPy's .npy format, which gives the type and shape of the bytes after it. */
#pragma once

#include <stdio.h>

#include "tensors.h"

/* A header's size is a multiple of the alignment. numpy.load takes up to 10,000 characters. */
enum { NPY_ALIGNMENT = 64, NPY_MAX_HEADER = 10012 };

typedef struct {
  char bytes[NPY_MAX_HEADER + 1];
  size_t size;
  uint64_t data_size; /* in bytes */
} NpyHeader;

OrtStatus* npy_read_header(FILE* file, NpyHeader* header, Layout* layout);
OrtStatus* npy_make_header(const Layout* layout, NpyHeader* header);
