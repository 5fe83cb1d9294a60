add_subdirectory(collectives)
add_subdirectory(scale)
add_subdirectory(wide/workers)

# The native contender of coordination.py.
add_executable(store_client EXCLUDE_FROM_ALL store_client.cc)
target_link_libraries(store_client PRIVATE muster_client)

# The replicas of lighthouse.py.
add_executable(lighthouse_load EXCLUDE_FROM_ALL lighthouse_load.cc)
target_link_libraries(lighthouse_load PRIVATE muster_torchft)
