# With the shared library, as a user's program has it.
muster_bench_program(collectives_c collectives.cc muster_c)
# Each of these has both the C and the C++ interface, which only the static libraries allow.
muster_bench_program(replica_native replica.cc muster_capi)
muster_bench_program(store_native store.cc muster_capi)
muster_bench_program(exact_sum_native exact_sum.cc muster_capi)
target_compile_options(exact_sum_native PRIVATE -O3 -march=native)  # For its bare loop.

# All that the suites start, apart from the peers of the collectives.
add_custom_target(wide_programs)
add_dependencies(wide_programs
  bare_loop collectives_c exact_sum_native muster_cli replica_native scale_load store_native)
