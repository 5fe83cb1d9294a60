muster_test(agents_test SOURCES agent_machine_test.cc LINKS muster_codec LABEL logic)
