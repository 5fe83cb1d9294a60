muster_test(xla_test SOURCES health_test.cc runtime_test.cc xla_test.cc
  LINKS muster_server muster_client)
