muster_library(agents
  SOURCES agent_machine.cc replica_plan.cc
  USES quorum)
