muster_test(stream_test SOURCES stream_test.cc LINKS muster_server)
