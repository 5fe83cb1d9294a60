muster_test(coordinator_test
  SOURCES codec_test.cc drain_test.cc journal_test.cc restore_test.cc state_file_test.cc
  LINKS muster_coordinator)
