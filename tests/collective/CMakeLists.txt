add_library(collective_world STATIC oracle.cc trial.cc world.cc)
target_link_libraries(collective_world PUBLIC muster_collective muster_test_support rapidcheck)
# Unlike other test code it is optimized, as the oracle visits every element.
set_target_properties(collective_world PROPERTIES MUSTER_OWN_HEADERS ON)
set_source_files_properties(oracle.cc PROPERTIES COMPILE_OPTIONS -O2)

muster_test(contract_test SOURCES allreduce_test.cc contract_test.cc kernel_test.cc quantized_test.cc
  shared_array_test.cc LINKS collective_world hwy::hwy)
muster_test(communicator_test
  SOURCES arguments_test.cc communicator_test.cc connect_test.cc control_channel_test.cc
          cost_model_test.cc diagnosis_test.cc frame_test.cc hostile_peer_test.cc
          kept_connections_test.cc late_link_test.cc message_test.cc shm_link_test.cc split_test.cc work_test.cc
  LINKS collective_world)

# On one host the links above are plain. Between hosts they are not.
foreach(program IN ITEMS contract_test communicator_test)
  add_test(NAME ${program}_with_tls COMMAND ${program} --gtest_filter=*Tcp*:*Mixed*:LateLink*)
  set_tests_properties(${program}_with_tls PROPERTIES
    ENVIRONMENT MUSTER_ENCRYPTION=always LABELS "core;tests/collective" TIMEOUT 600)
endforeach()

# Alone in its program, because it replaces operator new.
muster_test(allocation_test SOURCES allocation_test.cc LINKS collective_world)

add_executable(collective_rank rank_program.cc)
target_link_libraries(collective_rank PRIVATE collective_world)
muster_test(collective_process_test SOURCES bench_test.cc process_test.cc
  LINKS collective_world nlohmann_json::nlohmann_json NEEDS collective_rank muster_cli)
