cmake_minimum_required(VERSION 3.25)
project(Consumer LANGUAGES CXX)

find_package(Muster 0.1 REQUIRED)
add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE Muster::muster)
