# vralloc::torch. PyTorch has no stable C++ interface, so each project compiles the shim against its own.

# Says which of the names that versions.hpp asks about are in this PyTorch's allocator headers.
function(_vralloc_torch_features result sources)
  set(patterns "")
  foreach(folder IN LISTS TORCH_INCLUDE_DIRS)
    list(APPEND patterns "${folder}/c10/c*/*Allocator*.h" "${folder}/ATen/core/CachingHostAllocator.h")
  endforeach()
  file(GLOB headers ${patterns})
  set(code "")
  foreach(header IN LISTS headers)
    file(READ "${header}" text)
    string(APPEND code "${text}")
  endforeach()
  string(REGEX REPLACE "//[^\n]*" "" code "${code}")

  file(READ "${sources}/versions.hpp" questions)
  string(REGEX MATCHALL "TORCH_HAS_[A-Za-z0-9_]+" flags "${questions}")
  list(REMOVE_DUPLICATES flags)
  set(definitions "")
  foreach(flag IN LISTS flags)
    string(REPLACE TORCH_HAS_ "" name ${flag})
    if(code MATCHES "[^A-Za-z0-9_]${name}[^A-Za-z0-9_]")
      list(APPEND definitions ${flag}=1)
    else()
      list(APPEND definitions ${flag}=0)
    endif()
  endforeach()
  set(${result} ${definitions} PARENT_SCOPE)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${headers} "${sources}/versions.hpp")
endfunction()

# Sets `refusal` to why the target cannot be had, or to nothing.
function(_vralloc_add_torch refusal sources)
  set(${refusal} "" PARENT_SCOPE)
  if(TARGET vralloc::torch)
    return()
  elseif(NOT TARGET torch OR NOT TORCH_INCLUDE_DIRS)
    set(${refusal} "vralloc::torch needs find_package(Torch) to come first" PARENT_SCOPE)
    return()
  elseif(NOT TARGET c10_cuda OR Torch_VERSION VERSION_LESS 2.8)
    set(${refusal} "vralloc::torch needs a CUDA build of PyTorch 2.8 or later" PARENT_SCOPE)
    return()
  endif()

  _vralloc_torch_features(features "${sources}")
  add_library(vralloc_torch SHARED EXCLUDE_FROM_ALL "${sources}/shim.cpp")
  target_compile_definitions(vralloc_torch PRIVATE VRALLOC_TORCH_INSTALLS_ITSELF NDEBUG ${features})
  # Like the library, it is optimised in any build, and spared the project's choice of warnings.
  target_compile_options(vralloc_torch PRIVATE -O2 -w)
  target_link_libraries(vralloc_torch PRIVATE torch PUBLIC vralloc::vralloc)
  # The Python package finds it by this file's name, so that a process has one shim.
  string(TOUPPER "${CMAKE_BUILD_TYPE}" configuration)
  set_target_properties(vralloc_torch PROPERTIES
    CXX_STANDARD 20 CXX_STANDARD_REQUIRED ON CXX_VISIBILITY_PRESET hidden ${configuration}_POSTFIX "")

  # No symbol of it is used, so a linker that is given --as-needed would leave it out.
  add_library(vralloc::torch INTERFACE IMPORTED GLOBAL)
  set_property(TARGET vralloc::torch PROPERTY INTERFACE_LINK_LIBRARIES
    "-Wl,--push-state,--no-as-needed \"$<TARGET_FILE:vralloc_torch>\" -Wl,--pop-state" vralloc_torch)
endfunction()
