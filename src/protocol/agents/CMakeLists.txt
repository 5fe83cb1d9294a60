muster_library(agents
  SOURCES agent_machine.cc fleet_news.cc
  USES quorum)
