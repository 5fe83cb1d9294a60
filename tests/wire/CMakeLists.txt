muster_test(wire_test SOURCES foreign_peer_test.cc LINKS muster_server)
