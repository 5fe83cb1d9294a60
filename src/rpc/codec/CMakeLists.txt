muster_messages(messages muster/v1/agent muster/v1/coordination muster/v1/coordinator
  muster/v1/journal muster/v1/shard etcd/etcd)
muster_library(codec
  SOURCES agent_codec.cc call_screen.cc quorum_codec.cc record_codec.cc report_codec.cc
          session.cc ${messages}
  USES agents quorum status store
  PUBLIC protobuf::libprotobuf absl::cord)
target_include_directories(muster_codec SYSTEM PUBLIC "${PROJECT_BINARY_DIR}/generated")
