execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

# The stable ABI is used where pip asks for it: from Python 3.12 on.
nanobind_add_module(muster_python STABLE_ABI NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP
  native/arrays.cc native/call.cc native/calls_on_arrays.cc native/checkpoints.cc
  native/collectives.cc native/communicator.cc native/coordination.cc native/events.cc
  native/flat_arrays.cc native/gradients.cc native/job.cc native/module.cc native/replica.cc
  native/state.cc native/tensors.cc native/torchft.cc native/url_file_store.cc)
target_link_libraries(muster_python PRIVATE muster_commands muster_worker)
muster_export_only(muster_python "PyInit_*")
get_target_property(nanobind muster_python LINK_LIBRARIES)
list(FILTER nanobind INCLUDE REGEX "^nanobind-")
target_compile_options(${nanobind} PRIVATE -w)
set(package "${CMAKE_CURRENT_BINARY_DIR}/muster")
set_target_properties(muster_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}")
set_target_properties(muster_python ${nanobind} PROPERTIES MUSTER_OWN_HEADERS ON)

if(SKBUILD)
  install(TARGETS muster_python LIBRARY DESTINATION muster)
  install(TARGETS muster_cli RUNTIME DESTINATION muster/bin)
  if(MUSTER_LICENSES)
    set(licenses "${SKBUILD_METADATA_DIR}/licenses")
    install(DIRECTORY "${MUSTER_LICENSES}/" DESTINATION "${licenses}")
    file(GLOB license "${nanobind_DIR}/../../nanobind-*.dist-info/licenses/LICENSE")
    install(FILES ${license} DESTINATION "${licenses}/nanobind")
    # nanobind's hash table has its licence only as a comment.
    file(READ "${nanobind_DIR}/../ext/robin_map/include/tsl/robin_map.h" header)
    string(REGEX REPLACE "#ifndef.*" "" license "${header}")
    file(WRITE "${CMAKE_CURRENT_BINARY_DIR}/LICENSE" "${license}")
    install(FILES "${CMAKE_CURRENT_BINARY_DIR}/LICENSE" DESTINATION "${licenses}/robin-map")
  endif()
  return()
endif()

# With PYTHONPATH=build/python, the package is used from the checkout.
file(MAKE_DIRECTORY "${package}")
file(CREATE_LINK "${PROJECT_BINARY_DIR}/bin" "${package}/bin" SYMBOLIC)
file(GLOB_RECURSE sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/muster"
  muster/*.py muster/*.pyi muster/py.typed)
foreach(name IN LISTS sources)
  cmake_path(GET name PARENT_PATH folder)
  file(MAKE_DIRECTORY "${package}/${folder}")
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/muster/${name}" "${package}/${name}" SYMBOLIC)
endforeach()
