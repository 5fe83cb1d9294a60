muster_library(server
  SOURCES coordination_service.cc coordinator_host.cc doorway.cc http.cc lighthouse_pages.cc
          native_methods.cc node_session.cc port.cc server.cc session_method.cc stream_service.cc
          torchft_servers.cc xla_runtime_method.cc
  USES net coordinator torchft xla
  PRIVATE PkgConfig::microhttpd)
