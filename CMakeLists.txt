# The native library: a core, and one set of CPU kernels for each instruction set.
# setup.py runs this. New source files are found by themselves.
cmake_minimum_required(VERSION 3.24)
project(pytensor_ops LANGUAGES CXX)

set(PO_ISAS baseline CACHE STRING "The instruction sets to build kernels for")
set(PO_FLAGS "" CACHE STRING "Compiler and linker flags that overrule ours")
option(PO_OPENMP "Use threads, if the compiler has OpenMP" ON)

# po_cpu_supports in cpu_src/runtime/processor.cpp checks for the same features.
set(avx2_flags -mavx2 -mfma)
set(avx512_flags -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma)

set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_SHARED_MODULE_PREFIX "")
include_directories(${PROJECT_SOURCE_DIR})
add_compile_definitions(NDEBUG)
add_compile_options(
  -std=c++17 -pipe -g0 -Wall -Wextra -Wno-psabi -fvisibility=hidden
  -ffp-contract=fast -fno-math-errno -fwrapv
  -fno-strict-aliasing  # Tiles of floats also carry integer labels.
)
separate_arguments(overruling UNIX_COMMAND "${PO_FLAGS}")

function(add_native_library name)
  cmake_parse_arguments(PARSE_ARGV 1 own "" "" "SOURCES;FLAGS;HEADERS")
  add_library(${name} MODULE ${own_SOURCES})
  target_compile_options(${name} PRIVATE ${own_FLAGS} ${overruling})
  target_link_options(${name} PRIVATE ${overruling})
  # Parsing these again for each file would take a quarter of the build.
  target_precompile_headers(${name} PRIVATE
    <algorithm> <array> <atomic> <cmath> <cstring> <memory> <numeric> <string> <vector>
    ${own_HEADERS}
  )
endfunction()

file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS cpu_src/*.cpp)
list(FILTER kernel_sources EXCLUDE REGEX "cpu_src/runtime/")
foreach(isa IN LISTS PO_ISAS)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
    set(intrinsics <immintrin.h>)
  endif()
  add_native_library(kernels_${isa}
    SOURCES ${kernel_sources} FLAGS -O3 ${${isa}_flags} HEADERS ${intrinsics}
  )
  if(APPLE)  # The kernels find the core's symbols when they are loaded.
    target_link_options(kernels_${isa} PRIVATE -undefined dynamic_lookup)
  endif()
endforeach()

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
  common_src/*.cpp cpu_src/runtime/*.cpp cuda_src/*.cpp
)

# Every operation's validation is compiled here, once: see common_src/operation.h.
file(GLOB operations CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} common_src/ops/*.h)
list(TRANSFORM operations REPLACE ".+" "#include \"\\0\"\n")
string(JOIN "" includes ${operations})
file(CONFIGURE OUTPUT validation.cpp CONTENT "#define PO_COMPILING_VALIDATION\n${includes}")
list(APPEND core_sources ${PROJECT_BINARY_DIR}/validation.cpp)

# The host's compiler reads a .cu file for its launchers, unless a .cpp file beside it has them.
# The kernels themselves ship as source, so building needs no CUDA.
file(GLOB_RECURSE cuda_files CONFIGURE_DEPENDS cuda_src/*.cu)
foreach(file IN LISTS cuda_files)
  cmake_path(REPLACE_EXTENSION file .cpp OUTPUT_VARIABLE beside)
  if(NOT beside IN_LIST core_sources)
    set_source_files_properties(${file} PROPERTIES LANGUAGE CXX)
    list(APPEND core_sources ${file})
  endif()
endforeach()

add_native_library(core SOURCES ${core_sources} FLAGS -O2)
find_package(Threads REQUIRED)
target_link_libraries(core PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
if(PO_OPENMP)
  find_package(OpenMP)
endif()
if(PO_OPENMP AND OpenMP_CXX_FOUND)
  target_link_libraries(core PRIVATE OpenMP::OpenMP_CXX)
else()
  message(NOTICE "pytensor_ops: without OpenMP, kernels use one thread")
endif()
