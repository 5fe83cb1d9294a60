muster_library(store
  SOURCES barriers.cc dedup_table.cc key_value_store.cc live_queries.cc membership.cc
          missing_tracker.cc rank_set.cc store_machine.cc
  USES base
  PUBLIC absl::btree)
