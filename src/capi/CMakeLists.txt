muster_library(capi
  SOURCES arguments.cc call.cc calls_on_arrays.cc collectives.cc coordination.cc job.cc replica.cc
          store.cc
  USES worker)
set_source_files_properties(call.cc PROPERTIES
  COMPILE_DEFINITIONS MUSTER_VERSION="${PROJECT_VERSION}")
