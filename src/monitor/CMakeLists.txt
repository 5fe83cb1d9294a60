muster_library(monitor
  SOURCES chronicle.cc json.cc metrics.cc report.cc
  USES coordination fleet quorum
  PRIVATE nlohmann_json::nlohmann_json prometheus-cpp::core)
