# Provides trainrt::dnnl, hwy::hwy and, for the benchmarks, benchmark::benchmark_main.
# Each comes from the machine if a suitable one is installed, and otherwise from conda-forge.

set(TRAINRT_FETCH_PREFIX "${PROJECT_BINARY_DIR}/conda-forge")

# Accepts a oneDNN 3.13 or later 3.x that threads with libgomp and has no GPU runtime. This reads
# the headers because oneDNN's package file aborts the configuration for some other runtimes.
function(check_onednn result library)
  set(${result} FALSE PARENT_SCOPE)
  onednn_include_dir(include_dir "${library}")
  if(NOT include_dir)
    return()
  endif()
  file(READ "${include_dir}/oneapi/dnnl/dnnl_version.h" version)
  file(READ "${include_dir}/oneapi/dnnl/dnnl_config.h" config)
  execute_process(COMMAND "${CMAKE_OBJDUMP}" -p "${library}" OUTPUT_VARIABLE dynamic ERROR_QUIET)
  if(version MATCHES "DNNL_VERSION_MAJOR +3\n"
     AND config MATCHES "#define DNNL_CPU_RUNTIME DNNL_RUNTIME_OMP"
     AND config MATCHES "#define DNNL_GPU_RUNTIME DNNL_RUNTIME_NONE"
     AND dynamic MATCHES "NEEDED +libgomp")
    string(REGEX MATCH "DNNL_VERSION_MINOR +([0-9]+)" _ "${version}")
    if(CMAKE_MATCH_1 GREATER_EQUAL 13)
      set(${result} TRUE PARENT_SCOPE)
    endif()
  endif()
endfunction()

# The headers that belong to a library in <prefix>/lib or <prefix>/lib/<architecture>.
function(onednn_include_dir result library)
  cmake_path(GET library PARENT_PATH library_dir)
  find_path(found oneapi/dnnl/dnnl_version.h
            PATHS "${library_dir}/../include" "${library_dir}/../../include"
            NO_DEFAULT_PATH NO_CACHE)
  set(${result} "${found}" PARENT_SCOPE)
endfunction()

macro(find_dependencies)
  set(missing "")
  find_library(TRAINRT_DNNL_LIBRARY libdnnl.so VALIDATOR check_onednn)
  if(NOT TRAINRT_DNNL_LIBRARY)
    list(APPEND missing "onednn 3.13.* omp*")
  endif()
  find_package(hwy 1.4 CONFIG QUIET)
  if(NOT hwy_FOUND)
    list(APPEND missing "libhwy >=1.4,<2")
  endif()
  if(TRAINRT_BENCHMARKS)
    find_package(benchmark 1.8 CONFIG QUIET)
    if(NOT benchmark_FOUND)
      list(APPEND missing "benchmark >=1.8,<2")
    endif()
  endif()
endmacro()

find_dependencies()
if(missing)
  message(STATUS "Installing from conda-forge: ${missing}")
  execute_process(
    COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_LIST_DIR}/fetch_packages.py"
            "${TRAINRT_FETCH_PREFIX}" ${missing}
    RESULT_VARIABLE fetch_failed)
  list(PREPEND CMAKE_PREFIX_PATH "${TRAINRT_FETCH_PREFIX}")
  find_dependencies()
  if(fetch_failed OR missing)
    message(FATAL_ERROR "Could not get these from conda-forge: ${missing}. To build offline, "
                        "install them and add their prefix to CMAKE_PREFIX_PATH.")
  endif()
endif()
message(STATUS "oneDNN: ${TRAINRT_DNNL_LIBRARY}")

onednn_include_dir(dnnl_include_dir "${TRAINRT_DNNL_LIBRARY}")
add_library(trainrt::dnnl SHARED IMPORTED)
set_target_properties(trainrt::dnnl PROPERTIES
                      IMPORTED_LOCATION "${TRAINRT_DNNL_LIBRARY}"
                      INTERFACE_INCLUDE_DIRECTORIES "${dnnl_include_dir}")
