# Tests of the C++ headers, and the examples, built against an installed vralloc. See run.sh.
cmake_minimum_required(VERSION 3.23)
project(vralloc_cpp_tests LANGUAGES C CXX CUDA)

set(RMM_PACKAGES "" CACHE PATH "The site-packages folder that holds librmm and rapids_logger")
set(ONNXRUNTIME_PREFIX "" CACHE PATH "Where ONNX Runtime and DLPack are installed, if their tests are wanted")

find_package(vralloc REQUIRED COMPONENTS onnxruntime)
find_package(Threads REQUIRED)
enable_testing()

set(CMAKE_C_STANDARD 99)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CUDA_STANDARD 17)
# As system headers, ours would be spared the warnings.
set_target_properties(vralloc::vralloc PROPERTIES IMPORTED_NO_SYSTEM ON)
add_compile_options("$<$<COMPILE_LANGUAGE:C,CXX>:-Wall;-Wextra;-Wshadow;-pedantic;-Werror>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")

add_library(cuda_runtime INTERFACE)
target_include_directories(cuda_runtime SYSTEM INTERFACE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
find_library(cudart cudart_static HINTS ${CMAKE_CUDA_IMPLICIT_LINK_DIRECTORIES} REQUIRED)
target_link_libraries(cuda_runtime INTERFACE ${cudart} dl rt)

add_library(toolkit_cccl INTERFACE)
list(GET CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES 0 toolkit_include)
target_include_directories(toolkit_cccl SYSTEM INTERFACE ${toolkit_include}/cccl)
target_compile_definitions(toolkit_cccl INTERFACE LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)

add_library(rmm_cccl INTERFACE)
target_include_directories(rmm_cccl SYSTEM INTERFACE ${RMM_PACKAGES}/librmm/include/rapids)

add_library(rmm_library INTERFACE)
target_include_directories(rmm_library SYSTEM INTERFACE
  ${RMM_PACKAGES}/librmm/include ${RMM_PACKAGES}/rapids_logger/include)
target_link_libraries(rmm_library INTERFACE rmm_cccl cuda_runtime
  ${RMM_PACKAGES}/librmm/lib64/librmm.so ${RMM_PACKAGES}/rapids_logger/lib64/librapids_logger.so)
target_compile_features(rmm_library INTERFACE cxx_std_20)
# librmm finds its logger only if the program has loaded it.
target_link_options(rmm_library INTERFACE LINKER:--no-as-needed)

function(program name source)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE vralloc::vralloc Threads::Threads ${ARGN})
endfunction()

function(test name source)
  program(${ARGV})
  add_test(NAME ${name} COMMAND ${name})
  # A destructor can only print its failure.
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "(^|\n)vralloc: ")
endfunction()

test(basics basics.cpp)
test(lifetimes lifetimes.cpp)
target_link_options(lifetimes PRIVATE
  LINKER:--wrap=vralloc_free,--wrap=vralloc_free_on,--wrap=vralloc_block_use)
test(streams streams.cu)
test(streams_per_thread streams.cu)
target_compile_options(streams_per_thread PRIVATE --default-stream=per-thread)
test(thrust_of_toolkit thrust.cu)
test(thrust_of_rmm thrust.cu)
# As a system folder it would come after the toolkit's own.
target_include_directories(thrust_of_rmm PRIVATE ${RMM_PACKAGES}/librmm/include/rapids)
test(cccl_of_toolkit cccl.cpp toolkit_cccl cuda_runtime)
test(cccl_of_rmm cccl.cpp rmm_cccl cuda_runtime)
test(overflow overflow.cpp cuda_runtime)
# Its warning is expected.
set_tests_properties(overflow PROPERTIES FAIL_REGULAR_EXPRESSION "expected")
test(rmm rmm.cpp rmm_library)
add_library(per_thread_part OBJECT default_streams.cpp)
target_compile_definitions(per_thread_part PRIVATE CUDA_API_PER_THREAD_DEFAULT_STREAM)
target_link_libraries(per_thread_part PRIVATE vralloc::vralloc rmm_library)
test(default_streams default_streams.cpp rmm_library per_thread_part)

program(example_allocate ../../examples/allocate.c)
program(example_buffer ../../examples/buffer.cpp)
program(example_thrust_sort ../../examples/thrust_sort.cu)
program(example_rmm_buffer ../../examples/rmm_buffer.cpp rmm_library)
program(example_guards ../../examples/guards.cpp)
add_test(NAME example_guards COMMAND example_guards)
program(example_larger_than_memory ../../examples/larger_than_memory.cu)
add_test(NAME example_larger_than_memory COMMAND sh -c "$<TARGET_FILE:example_larger_than_memory> || exit 1")
set_tests_properties(example_larger_than_memory PROPERTIES SKIP_REGULAR_EXPRESSION "no GPU")

if(ONNXRUNTIME_PREFIX)
  find_path(onnxruntime_headers onnxruntime_cxx_api.h PATHS ${ONNXRUNTIME_PREFIX}/include
    PATH_SUFFIXES onnxruntime onnxruntime/core/session NO_DEFAULT_PATH REQUIRED)
  add_library(onnxruntime INTERFACE)
  target_include_directories(onnxruntime SYSTEM INTERFACE ${onnxruntime_headers})
  target_link_libraries(onnxruntime INTERFACE vralloc::onnxruntime ${ONNXRUNTIME_PREFIX}/lib/libonnxruntime.so)
  # It may need a newer C++ library than the compiler has, which lies beside it.
  target_link_options(onnxruntime INTERFACE LINKER:--allow-shlib-undefined)
  test(onnxruntime_options onnxruntime.cpp onnxruntime)
  program(example_onnxruntime ../../examples/onnxruntime_session.cpp onnxruntime)
  test(dlpack dlpack.cpp)
  target_include_directories(dlpack SYSTEM PRIVATE ${ONNXRUNTIME_PREFIX}/include)
endif()
