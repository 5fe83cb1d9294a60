muster_library(quorum
  SOURCES events.cc formation.cc job_machine.cc kept_work.cc last_quorum.cc learners.cc
          livelock_guard.cc member_machine.cc options.cc quorum_admission.cc
          quorum_decisions.cc quorum_machine.cc quorum_status.cc recovery_plan.cc
          replica_table.cc shard_lookups.cc shares.cc
  USES base
  PUBLIC absl::btree absl::int128)
