/* Uncompressed .npz files, as numpy.savez writes them: a ZIP archive of one .npy for each array. */
#pragma once

#include "tensors.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Fills an empty list, which stays empty on failure. Each array's checksum is verified. */
OrtStatus* npz_read(const char* path, Tensors* tensors);

/* An earlier file at the path stays whole until the new one is. */
OrtStatus* npz_write(const char* path, const Tensors* tensors);

#ifdef __cplusplus
}
#endif
