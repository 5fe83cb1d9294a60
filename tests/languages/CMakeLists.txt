# One rank in each language, for tests/interop/languages_test. Each sets a key, passes a barrier,
# reads every rank's key, and adds a power of ten to a sum.
add_executable(cpp_rank cpp_rank.cc)
target_link_libraries(cpp_rank PRIVATE muster_cxx)
add_executable(c_rank c_rank.c)
target_link_libraries(c_rank PRIVATE Muster::c)

muster_pytest(test_*.py)
