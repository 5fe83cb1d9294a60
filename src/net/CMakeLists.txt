muster_library(net
  SOURCES acceptor.cc address.cc close_watch.cc dialer.cc fork_guard.cc handshake.cc
          listener.cc local_channel.cc rendezvous.cc socket.cc this_host.cc tls.cc
  USES base
  PRIVATE absl::cord OpenSSL::Crypto)
