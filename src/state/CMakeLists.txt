muster_library(state
  SOURCES replica_state.cc room.cc state_image.cc step_buffers.cc transfer.cc
  USES net
  PRIVATE PkgConfig::xxhash)
