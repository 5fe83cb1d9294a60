muster_library(agents
  SOURCES agent_machine.cc
  USES quorum)
