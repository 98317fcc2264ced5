function(is_recent_highway result folder)
  l2norm_require_define(${result} "${folder}/hwy/base.h" HWY_MINOR 4)
  return(PROPAGATE ${result})
endfunction()
l2norm_find_headers(HIGHWAY_INCLUDE_DIR HEADER hwy/highway.h DESCRIPTION "Highway 1.4 or later"
                    PACKAGE "libhwy ==1.4.0" VALIDATOR is_recent_highway)

add_library(l2norm_highway INTERFACE)
target_include_directories(l2norm_highway SYSTEM INTERFACE "${HIGHWAY_INCLUDE_DIR}")
target_compile_definitions(l2norm_highway INTERFACE
  HWY_HEADER_ONLY HWY_DISABLE_PCLMUL_AES HWY_DISABLED_TARGETS=HWY_ALL_SVE)
if(L2NORM_X86_OR_ARM64)
  target_compile_definitions(l2norm_highway INTERFACE HWY_COMPILE_ONLY_STATIC)
else()
  # The portable kernels: 128-bit vectors in plain C++. Highway denies those to GCC, whose
  # vectoriser has miscompiled them, so that vectoriser is turned off instead.
  target_compile_definitions(l2norm_highway INTERFACE HWY_COMPILE_ONLY_EMU128 HWY_BROKEN_EMU128=0)
  target_compile_options(l2norm_highway INTERFACE $<$<CXX_COMPILER_ID:GNU>:-fno-tree-vectorize>)
endif()

add_library(l2norm_cpu STATIC
  careful_row.cc dispatch.cc pairwise_plan.cc processor.cc scale_gradient.cc tasks.cc)
target_link_libraries(l2norm_cpu PUBLIC l2norm_core PRIVATE l2norm_highway)

# The same sources for each instruction set, each in its own namespace.
function(add_instruction_set name)
  add_library(l2norm_${name} OBJECT
    simd/convert.cc simd/cosine.cc simd/kernel.cc simd/pairwise.cc simd/small_slabs.cc)
  target_link_libraries(l2norm_${name} PRIVATE l2norm_core l2norm_highway)
  target_compile_definitions(l2norm_${name} PRIVATE L2NORM_ISA=${name})
  target_compile_options(l2norm_${name} PRIVATE ${ARGN})
  target_sources(l2norm_cpu PRIVATE $<TARGET_OBJECTS:l2norm_${name}>)
  string(TOUPPER ${name} name)
  set_property(SOURCE dispatch.cc APPEND PROPERTY COMPILE_DEFINITIONS L2NORM_HAS_${name})
endfunction()

# Highway's own dispatch needs its compiled library, so dispatch.cc chooses instead.
# Narrowest first, because the linker keeps the first copy of an inline function that several share.
# runtime_tests/native/test_other_builds.py checks that no shared function holds wide instructions.
add_instruction_set(baseline)
if(L2NORM_X86)
  add_instruction_set(avx2 ${L2NORM_AVX2_FLAGS})
  if(L2NORM_AVX512_FLAGS)
    add_instruction_set(avx512 ${L2NORM_AVX512_FLAGS})
  endif()
endif()

l2norm_add_library(l2norm SOURCES ../capi/l2norm.cc HEADERS ../capi/l2norm.h)
target_link_libraries(l2norm PRIVATE l2norm_cpu)
