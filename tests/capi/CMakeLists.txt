muster_test(capi_test SOURCES calls_on_arrays_test.cc capi_test.cc LINKS muster_capi)
