muster_test(base_test SOURCES base_test.cc failure_detector_test.cc log_test.cc path_test.cc
  signals_test.cc wait_test.cc LINKS muster_base)
