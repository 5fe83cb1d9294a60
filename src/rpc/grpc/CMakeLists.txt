muster_library(grpc
  SOURCES channel.cc client_stream.cc completion_queue_pool.cc compression.cc grpc_support.cc
          service.cc unary_client.cc
  USES net
  PUBLIC grpc_libraries absl::cord
  PRIVATE ZLIB::ZLIB)
