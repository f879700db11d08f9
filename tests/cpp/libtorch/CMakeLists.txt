# A user's libtorch project, which gets vralloc from an install or, given SOURCE, by FetchContent.
cmake_minimum_required(VERSION 3.18)
project(vralloc_libtorch_tests LANGUAGES CXX)

find_package(Torch REQUIRED)
if(SOURCE)
  include(FetchContent)
  FetchContent_Declare(vralloc SOURCE_DIR "${SOURCE}")
  FetchContent_MakeAvailable(vralloc)
else()
  find_package(vralloc REQUIRED COMPONENTS torch)
  # As a dependency of the project would.
  find_package(vralloc REQUIRED COMPONENTS torch)
endif()

set(CMAKE_CXX_STANDARD 20)
# It is the default of Ubuntu's compilers.
add_link_options(LINKER:--as-needed)

# The program reaches vralloc::torch only through a static library's private link.
add_library(checks STATIC allocator.cpp)
target_link_libraries(checks PRIVATE torch vralloc::torch)
add_executable(libtorch main.cpp)
target_link_libraries(libtorch PRIVATE checks)

enable_testing()
foreach(name IN ITEMS before_first_use reporter zero_bytes backend_setting out_of_memory scoped_pool graph dlpack
    same_results)
  add_test(NAME ${name} COMMAND libtorch ${name})
  set_tests_properties(${name} PROPERTIES SKIP_RETURN_CODE 77 FAIL_REGULAR_EXPRESSION "(^|\n)vralloc: ")
endforeach()
set_tests_properties(backend_setting PROPERTIES ENVIRONMENT PYTORCH_CUDA_ALLOC_CONF=backend:native)

function(expect_start name variable printed)
  add_test(NAME ${name} COMMAND libtorch name)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT ${variable} PASS_REGULAR_EXPRESSION "${printed}")
endfunction()
expect_start(turned_off VRALLOC_TORCH=0 "^native")
expect_start(verbose VRALLOC_TORCH=verbose "is PyTorch's allocator in process.*vralloc")
expect_start(misspelt VRALLOC_TORCH_POOLS=plane "VRALLOC_TORCH_POOLS must be.*native")
expect_start(ignored PYTORCH_CUDA_ALLOC_CONF=max_split_size_mb:64 "of PyTorch: max_split_size_mb.*vralloc")

add_executable(unlinked unlinked.cpp)
target_link_libraries(unlinked PRIVATE c10_cuda)
add_test(NAME preloaded
  COMMAND sh -c [[LD_PRELOAD="$LD_PRELOAD $0" "$1"]] $<TARGET_FILE:vralloc_torch> $<TARGET_FILE:unlinked>)
set_tests_properties(preloaded PROPERTIES PASS_REGULAR_EXPRESSION "^allocated from vralloc")
