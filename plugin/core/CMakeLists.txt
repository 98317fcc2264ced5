add_library(l2norm_core STATIC cosine.cc operators.cc problem.cc)
# The C ABI's headers are installed side by side, so they include each other by bare name.
target_include_directories(l2norm_core PUBLIC .. .)
install(FILES l2norm_problem.h l2norm_thread_pool.h TYPE INCLUDE)

# For selection.h.
set(types ${L2NORM_TYPES})
list(FILTER types INCLUDE REGEX "^(float32|float64|float16|bfloat16)$")
if(NOT types OR NOT "${types}" STREQUAL "${L2NORM_TYPES}")
  message(FATAL_ERROR "L2NORM_TYPES is '${L2NORM_TYPES}'. It must list one or more of float32, "
                      "float64, float16 and bfloat16, with semicolons between them.")
endif()
list(TRANSFORM types TOUPPER)
list(TRANSFORM types PREPEND L2NORM_)
list(JOIN types "," types)
# Not for nvcc, which splits a definition at each comma.
target_compile_definitions(l2norm_core PUBLIC
  "$<$<COMPILE_LANGUAGE:CXX>:L2NORM_BUILDS_TYPES=${types}>"
  L2NORM_BUILDS_GRADIENT=$<BOOL:${L2NORM_GRADIENT}> L2NORM_BUILDS_COSINE=$<BOOL:${L2NORM_COSINE}>)
