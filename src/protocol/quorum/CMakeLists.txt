muster_library(quorum
  SOURCES events.cc formation.cc job_machine.cc last_quorum.cc livelock_guard.cc member_machine.cc
          options.cc quorum_machine.cc recovery_plan.cc replica_table.cc shard_lookups.cc
  USES base
  PUBLIC absl::btree)
