muster_library(coordinator
  SOURCES coordinator.cc drain.cc hub.cc
  USES coordination fleet monitor quorum storage wire)
