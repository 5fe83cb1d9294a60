muster_library(doctor
  SOURCES doctor_run.cc findings.cc link_probe.cc local_checks.cc
  USES collective worker
  PRIVATE nlohmann_json::nlohmann_json)
