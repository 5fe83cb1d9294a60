add_executable(scale_load load.cc streams.cc)
target_link_libraries(scale_load PRIVATE muster_client)
