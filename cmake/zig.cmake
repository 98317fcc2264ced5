# A toolchain file that cross-compiles with the clang and system libraries of PyPI's ziglang:
#   cmake --toolchain cmake/zig.cmake -DZIG_TARGET=x86_64-windows-gnu ...
list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES ZIG_TARGET ZIG)
if(NOT ZIG_TARGET MATCHES "^([a-z0-9_]+)-(linux|windows|macos)")
  message(FATAL_ERROR "Set ZIG_TARGET to a target such as aarch64-linux-gnu.2.28.")
endif()
set(CMAKE_SYSTEM_PROCESSOR ${CMAKE_MATCH_1})
set(system_of_linux Linux)
set(system_of_windows Windows)
set(system_of_macos Darwin)
set(CMAKE_SYSTEM_NAME ${system_of_${CMAKE_MATCH_2}})
find_program(ZIG NAMES python-zig zig REQUIRED)

# CMake wants each tool to be one program, and zig's are subcommands.
function(zig_tool variable name)
  set(script "${CMAKE_BINARY_DIR}/zig/${name}")
  list(JOIN ARGN " " arguments)
  file(CONFIGURE OUTPUT "${script}" CONTENT "#!/bin/sh\nexec '${ZIG}' ${name} ${arguments} \"$@\"\n")
  file(CHMOD "${script}" PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
  set(${variable} "${script}" CACHE FILEPATH "")
endfunction()
zig_tool(CMAKE_C_COMPILER cc -target ${ZIG_TARGET})
zig_tool(CMAKE_CXX_COMPILER c++ -target ${ZIG_TARGET})
zig_tool(CMAKE_AR ar)
zig_tool(CMAKE_RANLIB ranlib)
zig_tool(CMAKE_RC_COMPILER rc)

# zig builds its system libraries anew for each choice of optimisation and debug information.
# One choice serves CMake's trial builds and the real one.
set(CMAKE_C_FLAGS_INIT "-O3 -g0 -s")
set(CMAKE_CXX_FLAGS_INIT "-O3 -g0 -s")
set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
