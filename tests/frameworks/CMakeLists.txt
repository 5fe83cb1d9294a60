# These start the Python of `scripts/python-env --frameworks`. The examples take minutes, so
# `make test-full` runs examples.py.
muster_pytest(test_*.py)

# The newest JAX may need a newer Python than the package is built for. That one then gets a module
# of its own, beside the other in build/python.
set(MUSTER_FRAMEWORKS_PYTHON "" CACHE FILEPATH "What `scripts/python-env --frameworks-base` prints")
if(NOT MUSTER_BUILD_PYTHON OR NOT MUSTER_FRAMEWORKS_PYTHON)
  return()
endif()
execute_process(COMMAND "${MUSTER_FRAMEWORKS_PYTHON}" -c
  "import sysconfig as s; print(s.get_config_var('EXT_SUFFIX'), s.get_path('include'), sep=';')"
  OUTPUT_VARIABLE found OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(POP_FRONT found suffix headers)
get_target_property(usual_suffix muster_python SUFFIX)
if(suffix STREQUAL usual_suffix)
  return()
endif()

get_target_property(sources muster_python SOURCES)
list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/python/")
get_target_property(links muster_python LINK_LIBRARIES)
list(FILTER links EXCLUDE REGEX "^(nanobind|Python::)")
get_directory_property(nanobind DIRECTORY "${PROJECT_SOURCE_DIR}/python" DEFINITION nanobind_DIR)
cmake_path(GET nanobind PARENT_PATH nanobind)
add_library(muster_python_for_frameworks MODULE ${sources} "${nanobind}/src/nb_combined.cpp")
target_include_directories(muster_python_for_frameworks SYSTEM PRIVATE
  "${headers}" "${nanobind}/include" "${nanobind}/ext/robin_map/include")
target_link_libraries(muster_python_for_frameworks PRIVATE ${links})
# For the tests, optimizing it takes longer than it saves.
option(MUSTER_BENCHMARKING "Optimize the Python module of the frameworks' Python too" OFF)
target_compile_options(muster_python_for_frameworks PRIVATE
  $<$<NOT:$<BOOL:${MUSTER_BENCHMARKING}>>:-O0> -w -fno-strict-aliasing -fvisibility=hidden)
if(TARGET wide_programs)
  add_dependencies(wide_programs muster_python muster_python_for_frameworks)
endif()
muster_export_only(muster_python_for_frameworks "PyInit_*")
set_target_properties(muster_python_for_frameworks PROPERTIES
  OUTPUT_NAME _core PREFIX "" SUFFIX "${suffix}" MUSTER_OWN_HEADERS ON EXPORT_COMPILE_COMMANDS OFF
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/python/muster")
