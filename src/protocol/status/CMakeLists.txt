muster_library(status
  SOURCES json.cc metrics.cc recovery_tracker.cc report.cc
  USES store agents quorum
  PRIVATE nlohmann_json::nlohmann_json)
