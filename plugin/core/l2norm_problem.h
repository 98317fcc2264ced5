/* The description of one call, shared by every kernel and by the C ABI. */
#ifndef L2NORM_PROBLEM_H_
#define L2NORM_PROBLEM_H_

#include <stdint.h>

/* The numbers are those of ONNX's TensorProto.DataType. */
enum { L2NORM_FLOAT32 = 1, L2NORM_FLOAT16 = 10, L2NORM_FLOAT64 = 11, L2NORM_BFLOAT16 = 16 };
/* Only for one input of a cosine. */
enum { L2NORM_UINT8 = 2, L2NORM_INT8 = 3 };

/* A contiguous tensor seen as outer x length x inner, normalised over its middle axis. */
typedef struct l2norm_problem {
  int32_t type;
  int64_t outer;
  int64_t length;
  int64_t inner;
  /* Elements in the scale, which has the tensor's type: 0 for no scale, 1, or `length`. */
  int64_t scale_count;
  double sum_epsilon;
  double min_norm;
  double norm_epsilon;
} l2norm_problem;

/* Two contiguous tensors whose cosine similarity is wanted. Their shapes line up at the last axis,
 * as in NumPy. They must be equal on the normalised axes, and broadcast on the others. */
typedef struct l2norm_cosine_problem {
  int32_t type;
  int64_t a_rank;
  int64_t b_rank;
  const int64_t* a_shape;
  const int64_t* b_shape;
  /* The normalised axes, counted from 0 in the longer of the two shapes. */
  int64_t first_axis;
  int64_t axis_count;
  double sum_epsilon;
  double min_norm;
  double norm_epsilon;
  double min_product;
} l2norm_cosine_problem;

#endif /* L2NORM_PROBLEM_H_ */
