muster_library(net
  SOURCES acceptor.cc address.cc allow_list.cc certificates.cc close_watch.cc connection.cc
          dialer.cc encryption.cc fork_guard.cc handshake.cc keys.cc link_tls.cc listener.cc
          local_channel.cc local_jobs.cc rendezvous.cc socket.cc this_host.cc tls.cc token.cc
  USES base
  PUBLIC OpenSSL::SSL
  PRIVATE absl::cord)
