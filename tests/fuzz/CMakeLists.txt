set(sources checkpoint.cc frames.cc handshake.cc http.cc idx.cc json.cc launcher.cc links.cc
  mutate.cc packing.cc secrets.cc storage.cc target.cc transfer.cc wire.cc wire_store.cc
  wire_torchft.cc wire_training.cc)
set(layers muster_checkpoint muster_placement muster_collective muster_server muster_state
  nlohmann_json::nlohmann_json PkgConfig::xxhash ZLIB::ZLIB)

if(MUSTER_FUZZ)
  # It needs only these few files of the worker's layer, of the example and of the tests' support.
  set(borrowed src/worker/replica/shard_control.cc
    src/worker/replica/shard_messages.cc src/worker/replica/supervisor_link.cc
    src/worker/replica/signal_delay.cc src/worker/replica/stack_dump.cc tests/support/temp_dir.cc
    examples/fashion_mnist/dataset.cc examples/fashion_mnist/file_reader.cc)
  list(TRANSFORM borrowed PREPEND "${PROJECT_SOURCE_DIR}/")
  add_executable(muster_fuzz libfuzzer.cc ${sources} ${borrowed})
  target_include_directories(muster_fuzz PRIVATE
    .. "${PROJECT_SOURCE_DIR}/src" "${PROJECT_SOURCE_DIR}/examples/fashion_mnist")
  target_link_libraries(muster_fuzz PRIVATE ${layers})
  target_link_options(muster_fuzz PRIVATE -fsanitize=fuzzer)
  muster_program(muster_fuzz muster-fuzz)
  return()
endif()

muster_test(fuzz_test SOURCES fuzz_test.cc ${sources}
  LINKS ${layers} muster_worker fashion_mnist_model LABEL logic)

# Never built, but so the linter finds it.
add_library(muster_fuzz_entry OBJECT EXCLUDE_FROM_ALL libfuzzer.cc)
target_link_libraries(muster_fuzz_entry PRIVATE muster_test_support)
