muster_test(quorum_test
  SOURCES counters_test.cc kept_work_test.cc lease_test.cc member_machine_test.cc pacing_test.cc
          recovery_plan_test.cc scenario.cc scenario_test.cc shares_test.cc
  LINKS muster_quorum LABEL logic)
# Tests run in the build folder.
file(CREATE_LINK "${CMAKE_CURRENT_SOURCE_DIR}/scenarios" "${PROJECT_BINARY_DIR}/scenarios" SYMBOLIC)
