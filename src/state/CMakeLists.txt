muster_library(state
  SOURCES replica_state.cc state_image.cc step_buffers.cc
          transfer/receive_buffers.cc transfer/transfer.cc transfer/transfer_stream.cc
  USES net
  PRIVATE PkgConfig::xxhash)
