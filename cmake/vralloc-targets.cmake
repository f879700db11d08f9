# The public targets, defined once for the build tree and for find_package.

set(_vralloc_soname libvralloc.so.1)
# What Rust's standard library needs beyond the C compiler's defaults.
set(_vralloc_system_libraries dl m pthread rt util)

set(_vralloc_exports "${CMAKE_CURRENT_LIST_DIR}/vralloc-exports.txt")

# Further arguments go to add_library.
function(_vralloc_import_targets library_dir include_dir)
  add_library(vralloc::vralloc SHARED IMPORTED ${ARGN})
  set_target_properties(vralloc::vralloc PROPERTIES
    IMPORTED_LOCATION "${library_dir}/${_vralloc_soname}"
    IMPORTED_SONAME ${_vralloc_soname}
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}")

  # The adapter is a header, which needs the program's own ONNX Runtime.
  add_library(vralloc::onnxruntime INTERFACE IMPORTED ${ARGN})
  set_target_properties(vralloc::onnxruntime PROPERTIES
    INTERFACE_COMPILE_FEATURES cxx_std_17
    INTERFACE_LINK_LIBRARIES vralloc::vralloc)

  add_library(vralloc::vralloc_static STATIC IMPORTED ${ARGN})
  set_target_properties(vralloc::vralloc_static PROPERTIES
    IMPORTED_LOCATION "${library_dir}/libvralloc.a"
    INTERFACE_INCLUDE_DIRECTORIES "${include_dir}"
    INTERFACE_LINK_LIBRARIES "${_vralloc_system_libraries}")
  # A program exports its copy, so that the preload and plug-ins share its state. A shared library
  # does so anyway, and the option would change how its other symbols bind.
  set_property(TARGET vralloc::vralloc_static PROPERTY INTERFACE_LINK_OPTIONS
    "$<$<STREQUAL:$<TARGET_PROPERTY:TYPE>,EXECUTABLE>:LINKER:--dynamic-list=${_vralloc_exports}>")
endfunction()
