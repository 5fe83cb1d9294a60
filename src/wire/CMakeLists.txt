muster_messages(messages muster/v1/coordination muster/v1/coordinator muster/v1/crew
  muster/v1/fleet muster/v1/journal etcd/etcd)
muster_library(wire
  SOURCES call_assembler.cc channel.cc compression.cc decode.cc encode.cc fleet_codec.cc
          grpc_support.cc lanes.cc record_codec.cc report.cc session.cc unary_client.cc
          unary_service.cc ${messages}
  USES coordination fleet monitor net quorum
  PUBLIC muster_grpc absl::cord
  PRIVATE OpenSSL::Crypto ZLIB::ZLIB)
target_include_directories(muster_wire SYSTEM PUBLIC "${PROJECT_BINARY_DIR}/generated")
