muster_test(coordinator_test
  SOURCES drain_test.cc journal_test.cc restore_test.cc state_file_test.cc
  LINKS muster_core)
