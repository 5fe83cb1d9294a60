muster_library(coordination
  SOURCES barriers.cc coordination_machine.cc key_value_store.cc live_queries.cc membership.cc
          membership_record.cc missing_tracker.cc node_set.cc receipts.cc
  USES base
  PUBLIC absl::btree)
