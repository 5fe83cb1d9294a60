muster_messages(messages torchft/torchft)
muster_library(torchft
  SOURCES assignment.cc clients.cc codec.cc lighthouse_link.cc lighthouse_machine.cc
          lighthouse_service.cc manager_machine.cc manager_service.cc ${messages}
  USES grpc quorum)
target_include_directories(muster_torchft SYSTEM PRIVATE "${PROJECT_BINARY_DIR}/generated")
