muster_test(placement_test
  SOURCES launcher_cases_test.cc placement_test.cc port_agreement_test.cc signs_test.cc
  LINKS muster_placement nlohmann_json::nlohmann_json
  NEEDS muster_cli)
# Tests run in the build folder.
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/launcher_cases.json"
  "${PROJECT_BINARY_DIR}/launcher_cases.json" SYMBOLIC)
