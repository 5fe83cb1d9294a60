muster_library(doctor
  SOURCES findings.cc link_probe.cc local_checks.cc
  USES collective placement
  PRIVATE nlohmann_json::nlohmann_json)
