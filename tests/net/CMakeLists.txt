muster_test(net_test SOURCES address_test.cc rendezvous_test.cc tls_test.cc LINKS muster_net OpenSSL::SSL)
