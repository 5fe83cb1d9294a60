muster_test(launch_policy_test SOURCES shard_group_test.cc lines_test.cc replica_nodes_test.cc
  supervisor_test.cc LINKS muster_launch LABEL logic)

add_executable(counting_worker counting_worker.cc)
target_link_libraries(counting_worker PRIVATE muster_worker)

muster_test(launch_test SOURCES process_test.cc output_test.cc ranks_test.cc recovery_test.cc
  training_test.cc worker_count_test.cc
  LINKS muster_launch NEEDS muster_cli counting_worker)
