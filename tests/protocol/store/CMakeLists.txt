muster_test(store_test SOURCES dedup_table_test.cc machine_test.cc model_test.cc restart_test.cc
  LINKS muster_store LABEL logic)
