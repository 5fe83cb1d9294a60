muster_test(client_test
  SOURCES client_test.cc cluster.cc history_test.cc store_test.cc
  LINKS muster_client muster_server)
