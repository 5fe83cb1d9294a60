# The shared libraries for C and C++, and what `cmake --install` puts beside them.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

# muster_shared_library(TARGET FILE_NAME EXPORT_NAME EXPORTED_SYMBOLS layers...)
function(muster_shared_library target file_name export_name symbols)
  add_library(${target} SHARED)
  foreach(layer IN LISTS ARGN)
    target_sources(${target} PRIVATE $<TARGET_OBJECTS:muster_${layer}>)
    target_link_libraries(${target} PRIVATE muster_${layer})
  endforeach()
  target_include_directories(${target} INTERFACE
    $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
  muster_export_only(${target} "${symbols}")
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file_name} EXPORT_NAME ${export_name} LINKER_LANGUAGE CXX
    LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib")
endfunction()

muster_shared_library(muster_c muster c "muster_*" capi)
set_target_properties(muster_c PROPERTIES SOVERSION 1)
add_library(Muster::c ALIAS muster_c)

# Structs may grow, so each release has its own library name.
muster_shared_library(muster_cxx muster_cxx muster "extern \"C++\" { muster::*; }"
  base net placement kernels collective client torchft server worker)
set_target_properties(muster_cxx PROPERTIES SOVERSION ${PROJECT_VERSION})
target_compile_features(muster_cxx INTERFACE cxx_std_20)
target_link_libraries(muster_cxx INTERFACE absl::status absl::statusor absl::time)

set(package_dir "${CMAKE_INSTALL_LIBDIR}/cmake/Muster")
install(TARGETS muster_cli)
install(TARGETS muster_c muster_cxx EXPORT MusterTargets)
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT MusterTargets NAMESPACE Muster:: DESTINATION "${package_dir}")
write_basic_package_version_file(MusterConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/MusterConfig.cmake "${PROJECT_BINARY_DIR}/MusterConfigVersion.cmake"
  DESTINATION "${package_dir}")

# Paths are relative to the file itself, since the prefix may be chosen at installation.
file(RELATIVE_PATH include_from_lib "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
function(muster_pkg_config name language requires)
  configure_file(cmake/muster.pc.in ${name}.pc @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/${name}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endfunction()
muster_pkg_config(muster C "")
muster_pkg_config(muster_cxx C++20 "absl_status absl_statusor absl_time")
