include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# Only the sources that hold entry points are visible. zig's linker for macOS reads no export list.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

# CMake 3.25 asks the host whether macOS has @rpath. So a library that is built on Linux would be
# named by its path in the build folder, where the programs that link to it would look.
if(APPLE)
  set(CMAKE_SHARED_LIBRARY_RUNTIME_C_FLAG -Wl,-rpath,)
endif()

# Makes a shared library export the listed functions, and nothing else.
function(l2norm_export_only target)
  set(file "${CMAKE_CURRENT_BINARY_DIR}/${target}.exports")
  if(WIN32)
    string(APPEND file .def)
    string(JOIN "\n" content EXPORTS ${ARGN})
    target_sources(${target} PRIVATE "${file}")
  elseif(APPLE)
    list(TRANSFORM ARGN PREPEND _ OUTPUT_VARIABLE symbols)
    list(JOIN symbols "\n" content)
    target_link_options(${target} PRIVATE "LINKER:-exported_symbols_list,${file}")
  else()
    set(content "{ global: ${ARGN}; local: *; };")
    target_link_options(${target} PRIVATE "LINKER:--version-script=${file}")
  endif()
  file(CONFIGURE OUTPUT "${file}" CONTENT "${content}\n")
  set_property(TARGET ${target} APPEND PROPERTY LINK_DEPENDS "${file}")
endfunction()

# An installed shared library, l2norm::<name> to CMake users. It exports the functions that its
# HEADERS declare, and its EXPORTS. Unless it is UNLOADABLE, it stays in memory once it is loaded.
function(l2norm_add_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg UNLOADABLE "" "EXPORTS;SOURCES;HEADERS")
  add_library(${name} SHARED ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE l2norm_core)
  target_include_directories(${name} INTERFACE $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  foreach(header IN LISTS arg_HEADERS)
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
    file(READ ${header} text)
    string(REGEX MATCHALL "l2norm_[a-z0-9_]+\\(" functions "${text}")
    string(REPLACE "(" "" functions "${functions}")
    list(APPEND arg_EXPORTS ${functions})
  endforeach()
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET default)
  l2norm_export_only(${name} ${arg_EXPORTS})
  if(WIN32)
    # Every compiler gives the names that Microsoft's does, which native/libraries.py looks for.
    set_target_properties(${name} PROPERTIES PREFIX "" IMPORT_PREFIX "" IMPORT_SUFFIX .lib)
  elseif(NOT APPLE AND NOT arg_UNLOADABLE)
    # Java closes a library that a session still uses, a linked-in libstdc++ leaks at each load,
    # and zig's libraries would run their destructors at exit, in memory that is gone.
    target_link_options(${name} PRIVATE LINKER:-z,nodelete)
  endif()
  if(MINGW)
    target_link_options(${name} PRIVATE -static-libstdc++ -static-libgcc)
  endif()
  install(TARGETS ${name} EXPORT l2norm)
  install(FILES ${arg_HEADERS} TYPE INCLUDE)
endfunction()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/l2norm)
write_basic_package_version_file(l2norm-config-version.cmake COMPATIBILITY SameMajorVersion)
install(EXPORT l2norm FILE l2norm-config.cmake NAMESPACE l2norm:: DESTINATION ${package_folder})
install(FILES ${PROJECT_BINARY_DIR}/l2norm-config-version.cmake DESTINATION ${package_folder})
