muster_library(core
  SOURCES drain.cc quorum_service.cc store_service.cc
  USES agents quorum status storage store)
