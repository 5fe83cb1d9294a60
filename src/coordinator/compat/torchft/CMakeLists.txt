muster_messages(messages torchft/torchft)
muster_library(torchft
  SOURCES assignment.cc clients.cc codec.cc lighthouse_link.cc lighthouse_machine.cc
          lighthouse_service.cc manager_machine.cc manager_service.cc ${messages}
  USES codec grpc quorum)
