muster_test(checkpoint_test
  SOURCES folder_test.cc object_store_test.cc resharding_test.cc writer_test.cc
  LINKS muster_checkpoint)
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/checkpoints" "${CMAKE_CURRENT_BINARY_DIR}/checkpoints"
  SYMBOLIC)
