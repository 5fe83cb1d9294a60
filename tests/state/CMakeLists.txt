muster_test(state_test SOURCES spill_buffer_test.cc state_test.cc LINKS muster_state)
