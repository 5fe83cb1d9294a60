muster_library(state
  SOURCES exchange.cc fetch.cc replica_state.cc room.cc serve.cc state_image.cc step_buffers.cc
  USES net
  PRIVATE PkgConfig::xxhash)
