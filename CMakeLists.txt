cmake_minimum_required(VERSION 3.25)
project(Muster VERSION 0.1.0 LANGUAGES NONE)  # A missing compiler is told with all else.

option(MUSTER_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MUSTER_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(MUSTER_BUILD_PYTHON "Build the Python package, which needs nanobind" OFF)
option(MUSTER_FUZZ "Build the fuzzer in place of the tests, which needs Clang" OFF)
option(MUSTER_WERROR "Treat warnings as errors" OFF)
set(MUSTER_SANITIZE "" CACHE STRING "Value for -fsanitize=, such as address,undefined")

include(cmake/Dependencies.cmake)
include(cmake/Toolchain.cmake)
include(cmake/Targets.cmake)

# In dependency order: a folder may use only those before it.
foreach(layer IN ITEMS base net placement
                       collective/kernels collective
                       state state/checkpoint
                       protocol/quorum protocol/store protocol/agents protocol/status
                       rpc/stream rpc/grpc rpc/codec rpc/client
                       coordinator/storage coordinator/core coordinator/compat/xla
                       coordinator/compat/torchft coordinator/server
                       worker launch cli/doctor cli capi)
  add_subdirectory(src/${layer})
endforeach()

if(NOT SKBUILD)
  include(cmake/Install.cmake)
endif()
if(MUSTER_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(MUSTER_BUILD_EXAMPLES OR MUSTER_BUILD_TESTS)
  enable_language(C)
  add_subdirectory(examples/c)
  add_subdirectory(examples/fashion_mnist)
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT SKBUILD)
  add_subdirectory(bench)
endif()

if(MUSTER_FUZZ)
  add_subdirectory(tests/fuzz)
elseif(MUSTER_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

include(cmake/PrecompiledHeaders.cmake)
