muster_library(grpc
  SOURCES channel.cc completion_queue_pool.cc compression.cc grpc_support.cc
          service.cc unary_client.cc
  USES stream
  PUBLIC grpc_libraries absl::cord
  PRIVATE ZLIB::ZLIB)
# Later releases use abseil's log, whose settings belong to the program.
if(gRPC_VERSION VERSION_LESS 1.65)
  set_source_files_properties(grpc_support.cc PROPERTIES COMPILE_DEFINITIONS MUSTER_GRPC_HAS_OWN_LOG)
endif()
