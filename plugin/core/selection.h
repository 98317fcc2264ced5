// Which CPU kernels this build holds. CMakeLists.txt in this folder defines the macros.
#ifndef L2NORM_CORE_SELECTION_H_
#define L2NORM_CORE_SELECTION_H_

#include <initializer_list>

#include "core/cosine.h"

namespace l2norm {

inline constexpr bool kBuildsGradient = L2NORM_BUILDS_GRADIENT;
inline constexpr bool kBuildsCosine = L2NORM_BUILDS_COSINE;

constexpr bool Builds(Computation computation) {
  return (computation != Computation::kGradient || kBuildsGradient) &&
         (!IsCosine(computation) || kBuildsCosine);
}

constexpr bool BuildsType(int32_t type) {
  for (const int32_t built : {L2NORM_BUILDS_TYPES}) {
    if (built == type) return true;
  }
  return false;
}

// Null if the kernel was built. A type that no build has is left to CheckProblem.
inline const char* CheckBuilt(Computation computation, int32_t type) {
  if (!Builds(computation)) {
    return computation == Computation::kGradient
               ? "this library was built without the gradient (L2NORM_GRADIENT=OFF)"
               : "this library was built without the cosine similarity (L2NORM_COSINE=OFF)";
  }
  if (IsElementType(type) && !BuildsType(type)) {
    return "this library was built without that element type (see L2NORM_TYPES)";
  }
  return nullptr;
}

inline const char* CheckBuilt(Computation computation, int32_t a_type, int32_t b_type) {
  // CosineSimilarity reads inputs of two types through the loops of float32 or float64.
  const int32_t type = CosineType(a_type, b_type);
  const bool widens = computation == Computation::kCosine && a_type != b_type;
  const int32_t loops = widens && ElementSize(type) == 2 ? L2NORM_FLOAT32 : type;
  for (const int32_t needed : {a_type, b_type, loops}) {
    if (const char* error = CheckBuilt(computation, needed)) return error;
  }
  return nullptr;
}

}  // namespace l2norm

#endif  // L2NORM_CORE_SELECTION_H_
