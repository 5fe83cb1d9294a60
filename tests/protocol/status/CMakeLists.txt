muster_test(status_test SOURCES recovery_tracker_test.cc LINKS muster_status LABEL logic)
