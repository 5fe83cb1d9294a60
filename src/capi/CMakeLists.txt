muster_library(capi
  SOURCES arguments.cc call.cc calls_on_arrays.cc collectives.cc coordination.cc replica.cc store.cc
  USES worker)
