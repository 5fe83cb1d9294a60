muster_test(net_test LINKS muster_net
  SOURCES address_test.cc connection_test.cc rendezvous_test.cc tls_test.cc token_test.cc)
