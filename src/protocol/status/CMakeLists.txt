muster_library(status
  SOURCES delay_watch.cc json.cc metrics.cc recovery_tracker.cc report.cc
  USES store agents quorum
  PRIVATE nlohmann_json::nlohmann_json)
