muster_library(worker
  SOURCES bootstrap/bootstrap.cc bootstrap/config.cc bootstrap/coordinator_search.cc
          bootstrap/hosting.cc bootstrap/peer_addresses.cc
          job/address_exchange.cc job/job.cc
          replica/checkpoint_plan.cc replica/feeds.cc replica/first_shard.cc
          replica/first_shard_entry.cc replica/first_shard_vote.cc
          replica/follower.cc replica/learner.cc replica/member_list.cc
          replica/other_shard.cc replica/quorum_links.cc replica/replica.cc
          replica/replica_checkpoints.cc replica/shard_control.cc replica/shard_executor.cc
          replica/shard_messages.cc replica/signal_delay.cc replica/stack_dump.cc replica/stage.cc
          replica/step_loop.cc replica/step_record.cc replica/supervisor_link.cc
  USES placement collective state checkpoint server client
  PRIVATE absl::symbolize)

# What programs link: the public headers, and none of the layers' own.
add_library(muster_public INTERFACE)
add_library(Muster::muster ALIAS muster_public)
target_include_directories(muster_public INTERFACE "${PROJECT_SOURCE_DIR}/include")
target_link_libraries(muster_public INTERFACE
  absl::status absl::statusor absl::time $<LINK_ONLY:muster_worker>)
