add_library(toy_training STATIC toy_training.cc)
target_include_directories(toy_training PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(toy_training PUBLIC Muster::muster)

add_executable(toy_worker toy_worker.cc)
target_link_libraries(toy_worker PRIVATE toy_training)

file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/checkpoints" "${PROJECT_BINARY_DIR}/checkpoints"
  SYMBOLIC)
muster_test(job_test
  SOURCES checkpoint_test.cc connection_test.cc irreversible_test.cc large_job_test.cc
          membership_test.cc process_fault_test.cc shard_test.cc step_test.cc test_job.cc
  LINKS toy_training muster_worker
  NEEDS toy_worker)

add_executable(scripted_worker scripted_worker.cc)
target_link_libraries(scripted_worker PRIVATE toy_training absl::strings)

muster_test(launched_job_test
  SOURCES hosts_test.cc launched_job.cc lifecycle_test.cc lone_job_test.cc startup_test.cc
  LINKS toy_training muster_worker
  NEEDS scripted_worker muster_cli)
