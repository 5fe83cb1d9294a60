# The files peer_*.py need other programs, and are run by tests/interop/operations_test.
muster_pytest(test_*.py)

add_executable(crowd crowd.cc)
target_link_libraries(crowd PRIVATE muster_client)
