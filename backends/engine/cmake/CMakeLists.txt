# Builds the engine, choosing an optimisation level for each part of it.
#
# The tensor code keeps the engine's -O3. Most compile time goes to template-heavy C++ that runs
# once per start or per request, so that is built at -O1, and what runs once per token at -O2. What runs
# once or, as hybrid starts the server, never is built at -Og.
# Nothing is built at -O0: the linker keeps one copy of each inline function, and an unoptimised
# copy from a cold file would be used by the hot ones too.
cmake_minimum_required(VERSION 3.21)
project(hybrid-engine C CXX)

# GCC otherwise spends a tenth of its time collecting garbage.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:--param=ggc-min-heapsize=786432>)
add_subdirectory("${ENGINE_SOURCE}" llama EXCLUDE_FROM_ALL)

function(optimise_targets level)
  foreach(target IN LISTS ARGN)
    if(TARGET ${target})  # another version of the engine may lack it
      target_compile_options(${target} PRIVATE ${level})
    endif()
  endforeach()
endfunction()

# Takes the files that match the patterns, but for those that an earlier call has taken. They are compiled as
# one, which reads their headers and instantiates their templates once. That needs their private names to
# differ, which is known only of the pinned engine.
function(optimise_files level target folder)
  list(TRANSFORM ARGN PREPEND "${ENGINE_SOURCE}/${folder}/")
  file(GLOB files ${ARGN})
  list(REMOVE_ITEM files "" ${taken})
  set(taken ${taken} ${files} PARENT_SCOPE)
  if(NOT TARGET ${target})
    return()
  endif()
  if(PINNED)
    set_property(SOURCE ${files} TARGET_DIRECTORY ${target} PROPERTY HEADER_FILE_ONLY ON)
    list(GET files 0 first)
    get_filename_component(first "${first}" NAME)
    list(TRANSFORM files REPLACE ".+" "#undef FILENAME\n#include \"\\0\"\n")  # several define that macro
    string(JOIN "" includes ${files})
    set(files "${CMAKE_BINARY_DIR}/together/${target}-${first}")
    file(CONFIGURE OUTPUT "${files}" CONTENT "${includes}" @ONLY)
    target_sources(${target} PRIVATE "${files}")
    set_property(SOURCE "${files}" TARGET_DIRECTORY ${target} PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
    list(APPEND level $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  endif()
  set_property(SOURCE ${files} TARGET_DIRECTORY ${target} APPEND PROPERTY COMPILE_OPTIONS ${level})
endfunction()

optimise_targets(-O1 llama llama-common mtmd server-context llama-server-impl llama-bench-impl)
optimise_targets(-Og cpp-httplib llama-fit-params-impl llama-quantize-impl ggml-rpc-server)
optimise_targets(-O2 llama-perplexity-impl)

optimise_files(-O3 llama src llama-sampler.cpp)
optimise_files(-O2 llama src
  llama-batch.cpp llama-context.cpp llama-grammar.cpp llama-graph.cpp llama-kv-cache.cpp
  llama-vocab.cpp unicode.cpp)
optimise_files(-O1 llama src llama-kv-cache-*.cpp llama-memory*.cpp llama-moe-cache.cpp llama-hparams.cpp)
optimise_files(-O1 llama src models/[a-f]*.cpp)
optimise_files(-O1 llama src models/[g-l]*.cpp)
optimise_files(-O1 llama src models/*.cpp)
optimise_files(-Og llama src *.cpp)

optimise_files(-O3 llama-common common sampling.cpp)
optimise_files(-O2 llama-common common peg-parser.cpp)
optimise_files(-O1 llama-common common jinja/[l-v]*.cpp)
optimise_files(-O1 llama-common common chat.cpp parsers/*.cpp)
optimise_files(-O1 llama-common common chat-*.cpp jinja/caps.cpp json-schema*.cpp trie.cpp)
optimise_files(-O1 llama-common common
  common.cpp log.cpp ngram-*.cpp reasoning-budget.cpp speculative.cpp unicode.cpp)
optimise_files(-Og llama-common common
  arg.cpp console.cpp debug.cpp download.cpp file-lock.cpp fit.cpp hf-cache.cpp imatrix-loader.cpp preset.cpp)

optimise_files(-O2 mtmd tools/mtmd mtmd-image.cpp)
optimise_files(-O1 mtmd tools/mtmd mtmd-helper.cpp mtmd-helper-gen.cpp)
optimise_files(-Og mtmd tools/mtmd mtmd.cpp mtmd-model.cpp mtmd-subcontext.cpp mtmd-graph.cpp models/*.cpp)

optimise_files(-O1 server-context tools/server
  server-chat.cpp server-common.cpp server-context.cpp server-queue.cpp server-schema.cpp
  server-slot-sched.cpp server-stream.cpp server-task.cpp)
optimise_files(-Og server-context tools/server server-decision.cpp server-mcp.cpp server-realtime.cpp server-tools.cpp)
optimise_files(-Og llama-server-impl tools/server server*.cpp)
