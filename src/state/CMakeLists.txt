muster_library(state
  SOURCES device_copy.cc region.cc replica_state.cc state_buffer.cc state_image.cc step_buffers.cc
          transfer/receive_buffers.cc transfer/snapshot.cc transfer/spill_buffer.cc
          transfer/step_log.cc transfer/transfer.cc transfer/transfer_stream.cc
  USES net
  PRIVATE absl::int128 PkgConfig::xxhash ${CMAKE_DL_LIBS})
