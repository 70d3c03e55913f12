cmake_minimum_required(VERSION 3.26...4.1)
project(trainrt LANGUAGES CXX)

option(TRAINRT_EXTENSION "Build the Python extension" ON)
option(TRAINRT_BENCHMARKS "Build the C++ kernel benchmarks" OFF)
option(TRAINRT_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

# oneDNN and our kernels must share one OpenMP runtime, and only GCC generates code for libgomp.
if(NOT CMAKE_SYSTEM_NAME STREQUAL "Linux" OR NOT CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  message(FATAL_ERROR "trainrt builds on Linux with GCC, not on ${CMAKE_SYSTEM_NAME} with "
                      "${CMAKE_CXX_COMPILER_ID}. On Linux, install g++ and set CXX=g++.")
endif()

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra)
if(TRAINRT_SANITIZE)
  # vptr checks would need the type information of oneDNN's private C++ library.
  set(sanitizers -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_compile_options(${sanitizers} -O1 -g1 -fno-omit-frame-pointer)
  add_link_options(${sanitizers})
endif()

if(TRAINRT_EXTENSION)
  find_package(Python 3.14 REQUIRED COMPONENTS Interpreter Development.Module)
else()
  find_package(Python 3.14 REQUIRED COMPONENTS Interpreter)
endif()
find_package(OpenMP REQUIRED)
include(cmake/Dependencies.cmake)

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS
     src/onednn_ext/runtime/*.cpp src/onednn_ext/primitives/*.cpp src/onednn_ext/fused/*.cpp)
add_library(trainrt_kernels STATIC ${kernel_sources})
target_include_directories(trainrt_kernels PUBLIC src/onednn_ext)
target_link_libraries(trainrt_kernels PUBLIC trainrt::dnnl hwy::hwy OpenMP::OpenMP_CXX)
# ISO mode turns off the contraction of a * b + c; errno would keep sqrt from being inlined.
target_compile_options(trainrt_kernels PUBLIC -ffp-contract=fast -fno-math-errno)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # On x86 GCC leaves the order of instructions to the CPU, whose window is too short to overlap
  # the long chains of exp, erf and the like.
  set_source_files_properties(src/onednn_ext/fused/instructions.cpp
                              PROPERTIES COMPILE_OPTIONS "-fschedule-insns;-fsched-pressure")
  # Each Highway target compiles a kernel once more. Keep AVX-512, AVX2 and the SSE2 baseline.
  target_compile_definitions(trainrt_kernels PUBLIC
                             "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_SSE2))")
endif()

# Kernels register themselves through static objects, which the linker would otherwise drop.
set(all_kernels "$<LINK_LIBRARY:WHOLE_ARCHIVE,trainrt_kernels>")

if(TRAINRT_EXTENSION)
  include(cmake/Bundle.cmake)
  find_package(pybind11 CONFIG REQUIRED)
  file(GLOB_RECURSE binding_sources CONFIGURE_DEPENDS src/onednn_ext/bindings/*.cpp)
  pybind11_add_module(_native NO_EXTRAS ${binding_sources})
  target_link_libraries(_native PRIVATE ${all_kernels})
  target_link_options(_native PRIVATE "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map")
  install_with_private_libraries(_native trainrt/runtime)
endif()

if(TRAINRT_BENCHMARKS)
  file(GLOB_RECURSE benchmark_sources CONFIGURE_DEPENDS benchmarks/kernels/*.cpp)
  add_executable(kernel_benchmarks ${benchmark_sources})
  target_link_libraries(kernel_benchmarks PRIVATE ${all_kernels} benchmark::benchmark_main)
  # conda-forge's libraries need its libstdc++, which is newer than the compiler's and is found
  # beside them at run time.
  target_link_options(kernel_benchmarks PRIVATE LINKER:--allow-shlib-undefined)
endif()
