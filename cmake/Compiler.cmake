# What differs between compilers and processors: the flags, and which instruction sets to build.
include(CheckCXXSourceCompiles)

# The error bounds count every rounding, so the compiler may neither fuse nor reorder any.
set(flags -Wall -Wextra -fno-fast-math -fno-math-errno -ffp-contract=off)
set(L2NORM_AVX2_FLAGS -mavx2 -mfma -mf16c -mbmi -mbmi2 -mprfchw)
set(L2NORM_AVX512_FLAGS ${L2NORM_AVX2_FLAGS} -mavx512f -mavx512vl -mavx512bw -mavx512dq -mavx512cd)

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
  if(MSVC_VERSION LESS 1930)  # Before that, /fp:precise fuses multiplications and additions.
    message(FATAL_ERROR "l2norm needs Visual Studio 2022 or later.")
  endif()
  set(flags /W3 /fp:precise /bigobj /permissive- /utf-8 /Zc:lambda)
  set(L2NORM_AVX2_FLAGS /arch:AVX2)
  set(L2NORM_AVX512_FLAGS "")  # Highway does not trust this compiler's AVX-512.
elseif(CMAKE_CXX_COMPILER_FRONTEND_VARIANT STREQUAL "MSVC")
  list(TRANSFORM flags PREPEND /clang:)
elseif(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # This compiler spills wide vectors to a stack that it has not aligned for them.
  list(APPEND flags -Wa,-muse-unaligned-vector-move)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${flags}>")

if(CMAKE_CXX_BYTE_ORDER STREQUAL "BIG_ENDIAN")
  message(FATAL_ERROR "l2norm needs a little-endian processor.")
endif()

# The compiler is asked, since CMAKE_SYSTEM_PROCESSOR can name the host in Apple's and Microsoft's
# builds for another processor.
function(l2norm_check_processor result condition)
  set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
  set(CMAKE_REQUIRED_QUIET ON)
  check_cxx_source_compiles("#if !(${condition})\n#error\n#endif\nint main() {}" ${result})
endfunction()
l2norm_check_processor(L2NORM_X86 "(__x86_64__ || _M_X64) && !_M_ARM64EC")
l2norm_check_processor(L2NORM_X86_OR_ARM64 "__x86_64__ || _M_X64 || __aarch64__ || _M_ARM64")
