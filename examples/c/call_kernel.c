/* Normalises two rows through the C ABI, with no runtime at all. */
#include <l2norm.h>
#include <stdio.h>

int main(void) {
  const float x[4] = {3e30F, 4e30F, 0, 0};
  float y[4];
  const l2norm_problem problem = {.type = L2NORM_FLOAT32, .outer = 2, .length = 2, .inner = 1};
  const char* error = l2norm_cpu_forward(&problem, x, NULL, y, NULL);
  if (error != NULL) {
    fprintf(stderr, "%s\n", error);
    return 1;
  }
  printf("%g %g %g %g\n", y[0], y[1], y[2], y[3]);
  return 0;
}
