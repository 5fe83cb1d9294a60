muster_test(grpc_test SOURCES foreign_peer_test.cc LINKS muster_server)
