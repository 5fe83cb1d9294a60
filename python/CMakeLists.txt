find_package(Python 3.10 QUIET COMPONENTS Interpreter Development.Module)
if(NOT Python_FOUND)
  message(FATAL_ERROR "Muster needs Python 3.10 or later, with its headers. On Debian, run:\n"
    "  sudo apt-get install python3-dev\n")
endif()
execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_DIR OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(muster_python NB_SUPPRESS_WARNINGS NOMINSIZE NOSTRIP
  native/arrays.cc native/call.cc native/calls_on_arrays.cc native/collectives.cc
  native/communicator.cc native/coordination.cc native/events.cc native/job.cc native/module.cc
  native/replica.cc native/torchft.cc)
target_link_libraries(muster_python PRIVATE muster_worker)
muster_export_only(muster_python "PyInit_*")
target_compile_options(nanobind-static PRIVATE -w)
set(package "${CMAKE_CURRENT_BINARY_DIR}/muster")
set_target_properties(muster_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY "${package}")
set_target_properties(muster_python nanobind-static PROPERTIES MUSTER_OWN_HEADERS ON)

if(SKBUILD)
  install(TARGETS muster_python LIBRARY DESTINATION muster)
  install(TARGETS muster_cli RUNTIME DESTINATION muster/bin)
  return()
endif()

# With PYTHONPATH=build/python, the package is used from the checkout.
file(MAKE_DIRECTORY "${package}/torch")
file(CREATE_LINK "${PROJECT_BINARY_DIR}/bin" "${package}/bin" SYMBOLIC)
file(GLOB sources CONFIGURE_DEPENDS RELATIVE "${CMAKE_CURRENT_SOURCE_DIR}/muster"
  muster/*.py* muster/py.typed muster/torch/*.py)
foreach(name IN LISTS sources)
  file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/muster/${name}" "${package}/${name}" SYMBOLIC)
endforeach()
