muster_test(xla_test SOURCES runtime_test.cc xla_test.cc LINKS muster_server muster_client)
