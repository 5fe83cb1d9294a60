add_library(muster_simulation STATIC
  checker.cc coordinator_process.cc large_job.cc links.cc other_shard.cc simulation.cc
  worker.cc worker_following.cc worker_step.cc world.cc)
target_include_directories(muster_simulation PUBLIC "${PROJECT_SOURCE_DIR}/tests")
target_link_libraries(muster_simulation PUBLIC muster_quorum)

add_executable(simulate main.cc)
target_link_libraries(simulate PRIVATE muster_simulation)

muster_test(simulator_test SOURCES simulator_test.cc LINKS muster_simulation LABEL simulator)
