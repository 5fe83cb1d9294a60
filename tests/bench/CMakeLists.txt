muster_pytest(test_*.py)
if(MUSTER_BUILD_PYTHON)
  # `all` leaves out the benchmark's programs, and test_memory.py starts this one.
  add_custom_target(bench_test_programs ALL)
  add_dependencies(bench_test_programs muster_rank)
endif()
