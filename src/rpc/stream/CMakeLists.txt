muster_library(stream
  SOURCES client_stream.cc fork_check.cc frames.cc stream_server.cc
  USES net
  PUBLIC absl::cord
  PRIVATE ZLIB::ZLIB)
