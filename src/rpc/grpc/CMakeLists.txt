muster_library(grpc
  SOURCES channel.cc client_stream.cc completion_queue_pool.cc compression.cc grpc_support.cc
          stream_service.cc unary_client.cc unary_service.cc
  USES net
  PUBLIC grpc_libraries absl::cord
  PRIVATE OpenSSL::Crypto ZLIB::ZLIB)
