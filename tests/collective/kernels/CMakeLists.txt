muster_test(exact_sum_test SOURCES exact_sum_test.cc scaled_sum_test.cc
  LINKS muster_kernels hwy::hwy rapidcheck LABEL logic)
