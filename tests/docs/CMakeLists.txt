# Copies the C++ sample of each page to where samples_test.cc includes it.
file(GLOB pages CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/README.md" "${PROJECT_SOURCE_DIR}/docs/*.md")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})
foreach(page IN LISTS pages)
  file(READ "${page}" text)
  if(text MATCHES "```cpp\n([^`]*)```")
    get_filename_component(name "${page}" NAME_WE)
    file(CONFIGURE OUTPUT "samples/${name}.inc" CONTENT "${CMAKE_MATCH_1}" @ONLY)
  endif()
endforeach()

muster_test(samples_test SOURCES samples_test.cc LINKS Muster::muster LABEL e2e)
target_include_directories(samples_test SYSTEM PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
muster_pytest(test_*.py)
