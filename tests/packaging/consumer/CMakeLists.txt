# A user's project. tests/packaging/check.sh copies it out of the checkout and builds it in each way.
cmake_minimum_required(VERSION 3.16)
project(consumer LANGUAGES C CXX)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(vralloc GIT_REPOSITORY "${GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(vralloc)
elseif(SUBDIRECTORY)
  add_subdirectory("${SUBDIRECTORY}" vralloc EXCLUDE_FROM_ALL)
else()
  find_package(vralloc ${WANTED_VERSION} REQUIRED ${WANTED_COMPONENTS})
  # As a dependency of the project would.
  find_package(vralloc REQUIRED)
endif()

add_executable(c_shared main.c)
target_link_libraries(c_shared PRIVATE vralloc::vralloc)

add_executable(c_static main.c)
target_link_libraries(c_static PRIVATE vralloc::vralloc_static)

add_executable(cpp_shared main.cpp)
target_compile_features(cpp_shared PRIVATE cxx_std_17)
target_link_libraries(cpp_shared PRIVATE vralloc::vralloc)
