muster_test(status_test SOURCES metrics_test.cc recovery_tracker_test.cc
  LINKS muster_status LABEL logic)
