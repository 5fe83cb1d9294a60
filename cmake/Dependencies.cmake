# Finds the compiler and the libraries, and names all that is lacking in one message.
# scripts/install-packages lists the same Debian packages.

set(lacking "")
set(lacking_packages "")

macro(muster_lacks what debian_packages)
  string(APPEND lacking "  - ${what}\n")
  string(APPEND lacking_packages " ${debian_packages}")
endmacro()

# muster_need(NAME LEAST_VERSION DEBIAN_PACKAGES arguments of find_package...)
# The version is compared here, since some packages accept no request but for their own.
macro(muster_need name least debian_packages)
  if(CMAKE_CXX_COMPILER_LOADED)
    find_package(${name} QUIET ${ARGN})
  endif()
  if(NOT ${name}_FOUND)
    muster_lacks("${name} ${least} or later" "${debian_packages}")
  elseif(${name}_VERSION AND ${name}_VERSION VERSION_LESS ${least})
    muster_lacks("${name} ${least} or later (found ${${name}_VERSION})" "${debian_packages}")
  endif()
endmacro()

include(CheckLanguage)
check_language(CXX)
set(compilers "GCC 12 or Clang 16, or later")
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
  find_package(Threads REQUIRED)
  set(compiler "${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}")
  if(compiler MATCHES "^(GNU ([0-9]|1[01])|Clang ([0-9]|1[0-5]))\\.")
    muster_lacks("${compilers} (found ${compiler})" g++)
  endif()
else()
  muster_lacks("${compilers}; without a compiler, the rest could not be looked for" g++)
endif()

muster_need(PkgConfig 0.29 pkgconf)
muster_need(absl 20220623 libabsl-dev)
muster_need(OpenSSL 3.0 libssl-dev)
muster_need(ZLIB 1.2 zlib1g-dev)
muster_need(hwy 1.0 libhwy-dev)
muster_need(CLI11 2.1 libcli11-dev)
muster_need(nlohmann_json 3.11 nlohmann-json3-dev)
muster_need(Boost 1.81 libboost1.81-dev CONFIG)
if(PkgConfig_FOUND)
  pkg_check_modules(xxhash QUIET IMPORTED_TARGET libxxhash)
endif()
if(NOT xxhash_FOUND)
  muster_lacks(xxHash libxxhash-dev)
endif()
if(MUSTER_BUILD_EXAMPLES OR MUSTER_BUILD_TESTS)
  muster_need(Eigen3 3.4 libeigen3-dev NO_MODULE)
endif()
if(MUSTER_BUILD_PYTHON)
  muster_need(Python 3.10 python3-dev COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()

# gRPC's package names its plugins, and ends the configuration at once if they are not installed.
find_program(MUSTER_GRPC_PLUGIN grpc_cpp_plugin)
if(NOT MUSTER_GRPC_PLUGIN AND NOT gRPC_DIR)
  set(CMAKE_DISABLE_FIND_PACKAGE_gRPC ON)
endif()
muster_need(gRPC 1.51 "libgrpc++-dev protobuf-compiler-grpc" CONFIG)
# gRPC brings the protobuf that it was built with.
if(NOT TARGET protobuf::libprotobuf)
  muster_need(Protobuf 3.21 libprotobuf-dev)
endif()
if(NOT TARGET protobuf::protoc)
  muster_lacks(protoc protobuf-compiler)
endif()

# Two shared copies of gRPC in one process (jaxlib brings its own) merge their unique symbols and
# crash, so archives take the place of its shared libraries. What gRPC itself needs stays as it is.
# ThreadSanitizer, though, can be told to pass over a shared library, but not over part of a program.
if(gRPC_FOUND AND NOT MUSTER_SANITIZE STREQUAL "thread")
  get_directory_property(targets IMPORTED_TARGETS)
  list(FILTER targets INCLUDE REGEX "^gRPC::")
  foreach(target IN LISTS targets)
    get_target_property(location ${target} LOCATION)
    string(REGEX REPLACE "\\.so[.0-9]*$" ".a" archive "${location}")
    if(EXISTS "${archive}")
      set_target_properties(${target} PROPERTIES IMPORTED_CONFIGURATIONS "" IMPORTED_LOCATION "${archive}")
    elseif(MUSTER_BUILD_PYTHON AND target STREQUAL "gRPC::grpc++")
      muster_lacks("gRPC's static libraries" libgrpc++-dev)
    endif()
  endforeach()
endif()

if(lacking)
  message(FATAL_ERROR "To build Muster, this system lacks:\n${lacking}"
    "On Debian 12, this installs them:\n  sudo apt-get install${lacking_packages}\n"
    "Muster's wheel needs none of them, and runs on any Linux with glibc 2.28 or later. "
    "`make wheel` builds it on Debian 12: see \"Install\" in docs/python.md.\n")
endif()

# Without the compiler flags of what gRPC links, which would not match the precompiled headers.
add_library(grpc_libraries INTERFACE)
target_link_libraries(grpc_libraries INTERFACE $<LINK_ONLY:gRPC::grpc++> protobuf::libprotobuf OpenSSL::SSL)
target_include_directories(grpc_libraries SYSTEM INTERFACE
  $<TARGET_PROPERTY:gRPC::grpc++,INTERFACE_INCLUDE_DIRECTORIES>)
