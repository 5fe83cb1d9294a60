muster_library(fleet
  SOURCES fleet_machine.cc
  USES quorum)
