# Sets `variable` to the folder that holds `header`: the user's own copy if there is one, else that
# of a conda-forge package, unpacked into the build folder.
function(l2norm_find_headers variable)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "HEADER;PACKAGE;DESCRIPTION;VALIDATOR" "SUFFIXES")
  set(search ${variable} ${arg_HEADER} PATH_SUFFIXES ${arg_SUFFIXES} VALIDATOR ${arg_VALIDATOR}
      DOC "Include folder of ${arg_DESCRIPTION}")
  find_path(${search})
  set(prefix "${PROJECT_BINARY_DIR}/headers/${variable}")
  install(DIRECTORY "${prefix}/notices/" TYPE DOC OPTIONAL)

  if(NOT ${variable})
    set(reason "Python was not found")
    find_package(Python QUIET COMPONENTS Interpreter)
    if(Python_FOUND)
      message(STATUS "Fetching ${arg_PACKAGE} from conda-forge")
      # Headers are the same on every system, but conda-forge's packages and their layout are not.
      execute_process(
        COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fetch_conda.py"
                --no-deps --platform linux-64 "${prefix}" "${arg_PACKAGE}"
        ERROR_VARIABLE errors ERROR_STRIP_TRAILING_WHITESPACE)
      string(REGEX REPLACE ".*\n([A-Za-z_.]+(Error|Exception))" "\\1" reason "${errors}")
    endif()
    find_path(${search} PATHS "${prefix}/include" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
    set(reason "Fetching '${arg_PACKAGE}' from conda-forge with py-rattler failed: ${reason}")
  else()
    set(usable FALSE)
    if(EXISTS "${${variable}}/${arg_HEADER}")
      set(usable TRUE)
      cmake_language(CALL ${arg_VALIDATOR} usable "${${variable}}")
    endif()
    if(usable)
      return()
    endif()
    set(reason "'${${variable}}' has no ${arg_HEADER} of such a version.")
    unset(${variable} CACHE)
  endif()

  if(NOT ${variable})
    message(FATAL_ERROR
      "l2norm needs the headers of ${arg_DESCRIPTION}. ${reason}\n"
      "Supply the folder that holds ${arg_HEADER}:\n"
      "  cmake -D${variable}=FOLDER ...\n"
      "  pip install . -C cmake.define.${variable}=FOLDER\n")
  endif()
endfunction()

# For validators: clears `result` unless `file` defines `macro` as at least `minimum`.
function(l2norm_require_define result file macro minimum)
  file(STRINGS "${file}" line REGEX "^#define ${macro} ")
  string(REGEX MATCH "[0-9]+$" value "${line}")
  if(NOT value GREATER_EQUAL minimum)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
