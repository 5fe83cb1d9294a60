muster_library(state
  SOURCES replica_state.cc state_image.cc step_buffers.cc
          transfer/receive_buffers.cc transfer/served_snapshot.cc transfer/spill_buffer.cc
          transfer/step_log.cc transfer/transfer.cc transfer/transfer_stream.cc
  USES net
  PRIVATE absl::int128 PkgConfig::xxhash)
