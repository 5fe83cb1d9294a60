muster_library(fleet
  SOURCES fleet_machine.cc fleet_news.cc
  USES quorum)
