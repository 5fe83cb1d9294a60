muster_messages(messages xla/coordination)
muster_library(xla
  SOURCES methods.cc xla_adapter.cc ${messages}
  USES core grpc)
