# The plugin, the scheduler and the probe. They link against an engine that is already built, so a change here
# recompiles nothing else.
cmake_minimum_required(VERSION 3.21)
project(hybrid-native CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${CMAKE_BINARY_DIR}/bin")
# They all end up beside the engine's libraries.
set(CMAKE_BUILD_WITH_INSTALL_RPATH ON)
set(CMAKE_INSTALL_RPATH "$ORIGIN")

add_compile_options(-Wall -Wextra -Wshadow)
# GCC otherwise spends a tenth of its time collecting garbage.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=786432>)
include_directories(.)
foreach(folder ggml/include ggml/src include src common tools/mtmd tools/server vendor)
  include_directories(SYSTEM "${ENGINE_SOURCE}/${folder}")
endforeach()
link_directories("${ENGINE_BIN}")

# Of an engine without our hooks, we use only the public interface of its tensor library.
if(PLAIN)
  add_executable(hybrid-probe probe/main.cpp probe/devices.cpp)
  target_compile_definitions(hybrid-probe PRIVATE HYBRID_PLAIN)
  target_link_libraries(hybrid-probe PRIVATE ggml ggml-base)
  return()
endif()

# This test of the engine's own writes a tiny model of any architecture.
if(SAMPLE_WRITER)
  add_executable(${SAMPLE_WRITER} "${ENGINE_SOURCE}/tests/${SAMPLE_WRITER}.cpp")
  set_target_properties(${SAMPLE_WRITER} PROPERTIES INSTALL_RPATH "${ENGINE_BIN}")
  target_compile_options(${SAMPLE_WRITER} PRIVATE -O0 -w)
  target_link_libraries(${SAMPLE_WRITER} PRIVATE llama-common llama ggml ggml-base)
  return()
endif()

find_package(Threads REQUIRED)
file(GLOB plugin_sources base/*.cpp plugin/*.cpp threads/*.cpp domain/*.cpp overlay/*.cpp context/*.cpp
  streaming/*.cpp disk/*.cpp)
add_library(hybrid MODULE ${plugin_sources})
set_target_properties(hybrid PROPERTIES CXX_VISIBILITY_PRESET hidden)
# The domains' threads never end, so the library must never be unloaded.
target_link_options(hybrid PRIVATE "LINKER:-z,nodelete" "LINKER:--no-undefined")
target_link_libraries(hybrid PRIVATE reduce llama ggml-cpu ggml ggml-base Threads::Threads)

# KERNELS is avx2 or avx512 on x86-64, and empty elsewhere. VNNI is found at run time, so that one build suits
# every processor of its family. An engine that NEEDS_VNNI anyway has only that form.
if(KERNELS)
  include(CheckCXXCompilerFlag)
  set(flags -mavx2 -mfma -mf16c -ffp-contract=fast)
  if(KERNELS STREQUAL "avx512")
    list(APPEND flags -mavx512f -mavx512bw -mavx512dq -mavx512vl -DHYBRID_LANES=16)
    set(vnni avx512vnni)
  else()
    list(APPEND flags -DHYBRID_LANES=8)
    set(vnni avxvnni)
  endif()

  function(add_kernels name)
    add_library(${name} OBJECT ${ARGN})
    set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)
    target_compile_options(${name} PRIVATE -O2 ${flags})
    target_link_libraries(hybrid PRIVATE ${name})
  endfunction()

  file(GLOB twice kernels/products/*.cpp kernels/attention/*.cpp)
  file(GLOB once kernels/recurrent/*.cpp kernels/rows/*.cpp)
  file(GLOB plain kernels/*.cpp)
  check_cxx_compiler_flag(-m${vnni} has_vnni)
  if(has_vnni AND NEEDS_VNNI)
    add_kernels(basic ${once})
    target_compile_definitions(hybrid PRIVATE HYBRID_ONLY_VNNI)
  else()
    add_kernels(basic ${twice} ${once})
  endif()
  target_compile_definitions(basic PRIVATE HYBRID_VNNI=0)
  target_sources(hybrid PRIVATE ${plain})
  target_compile_definitions(hybrid PRIVATE HYBRID_KERNELS)
  if(has_vnni)
    add_kernels(vnni ${twice})
    target_compile_options(vnni PRIVATE -m${vnni} -DHYBRID_VNNI=1)
    target_compile_definitions(hybrid PRIVATE HYBRID_VNNI_FEATURE="${vnni}")
  endif()
endif()

# The probe times the same all-reduce that the engine is given.
file(GLOB reduce_sources reduce/*.cpp)
add_library(reduce OBJECT ${reduce_sources})
set_target_properties(reduce PROPERTIES CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON)

# These read the engine's largest headers, so each group is compiled as one file.
file(GLOB server_sources RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}" server/*.cpp grammar/*.cpp)
function(add_group name level)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON)
  target_compile_options(${name} PRIVATE ${level})
  list(REMOVE_ITEM server_sources ${ARGN})
  set(server_sources ${server_sources} PARENT_SCOPE)
endfunction()
add_group(requests -O1 server/checkpoints.cpp server/drafter.cpp server/front.cpp server/prompt_cache.cpp
  server/scheduler.cpp grammar/framing.cpp grammar/request.cpp grammar/schema.cpp)
add_group(sampling -O2 grammar/machine.cpp grammar/matcher.cpp grammar/region.cpp grammar/sampler.cpp)
add_library(hybrid-scheduler MODULE ${server_sources} base/crash.cpp)
set_target_properties(hybrid-scheduler PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_link_libraries(hybrid-scheduler PRIVATE sampling requests)
target_link_options(hybrid-scheduler PRIVATE "LINKER:--no-undefined")
target_link_libraries(hybrid-scheduler PRIVATE llama-server-impl llama-common mtmd llama ggml-base Threads::Threads
  ${CMAKE_DL_LIBS})

add_executable(hybrid-check-lent lent/check.cpp)

file(GLOB probe_sources probe/*.cpp)
add_executable(hybrid-probe ${probe_sources} base/staging.cpp server/sequences.cpp)
target_compile_options(hybrid-probe PRIVATE -O1)
target_link_libraries(hybrid-probe PRIVATE reduce llama-common mtmd llama ggml ggml-base ${CMAKE_DL_LIBS})

# Most of the time for a small file goes to the standard headers, so each folder is compiled as one file.
foreach(target hybrid hybrid-scheduler hybrid-probe)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME folder)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${folder})
  endforeach()
endforeach()
