muster_library(doctor
  SOURCES examination.cc findings.cc link_survey.cc local_checks.cc
  USES collective job
  PRIVATE nlohmann_json::nlohmann_json)
