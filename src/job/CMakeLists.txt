muster_library(job
  SOURCES address_exchange.cc checkpoint_plan.cc checkpoint_settings.cc coordinator_search.cc
          crew.cc crew_codec.cc follower.cc hosted_coordinator.cc job.cc job_links.cc leader.cc
          leader_between_steps.cc leader_vote.cc member_list.cc orders.cc peer_addresses.cc
          quorum_links.cc replica.cc replica_checkpoints.cc settings.cc shard_worker.cc
          signal_delay.cc stack_dump.cc stage.cc step_loop.cc supervisor_link.cc venue.cc
  USES cluster collective state checkpoint server client
  PRIVATE absl::symbolize)

# What programs link: the public headers, and none of the layers' own.
add_library(muster_public INTERFACE)
add_library(Muster::muster ALIAS muster_public)
target_include_directories(muster_public INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(muster_public INTERFACE
  absl::status absl::statusor absl::time $<LINK_ONLY:muster_job>
  $<LINK_ONLY:muster_exact>)
