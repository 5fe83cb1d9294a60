muster_library(kernels
  SOURCES accumulate.cc exact_sum.cc fixed_point.cc quantize.cc reduce.cc scaled_sum.cc
  USES base
  PRIVATE hwy::hwy)

# A fused multiply-add rounds once where other processors round twice, and ranks must agree.
set_source_files_properties(accumulate.cc quantize.cc reduce.cc scaled_sum.cc
  PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
