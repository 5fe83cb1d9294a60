muster_test(monitor_test SOURCES chronicle_test.cc LINKS muster_monitor LABEL logic)
