muster_test(coordination_test SOURCES machine_test.cc model_test.cc receipts_test.cc
  restart_test.cc
  LINKS muster_coordination LABEL logic)
