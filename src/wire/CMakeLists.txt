muster_messages(messages muster/v1/coordination muster/v1/coordinator muster/v1/crew)
muster_library(wire
  SOURCES channel.cc decode.cc encode.cc grpc_support.cc report.cc session.cc unary_client.cc
          unary_service.cc ${messages}
  USES coordination net quorum
  PUBLIC muster_grpc absl::cord
  PRIVATE OpenSSL::Crypto)
target_include_directories(muster_wire SYSTEM PUBLIC "${PROJECT_BINARY_DIR}/generated")
