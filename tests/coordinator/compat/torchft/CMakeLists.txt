configure_file(quorum_cases.json "${PROJECT_BINARY_DIR}/quorum_cases.json" COPYONLY)
muster_test(torchft_test
  SOURCES lighthouse_machine_test.cc manager_machine_test.cc quorum_cases_test.cc servers_test.cc
  LINKS muster_server nlohmann_json::nlohmann_json)
