muster_pytest(test_*.py)

# It has the name of CUDA's driver, so that torch finds it when it opens that.
file(GLOB sources CONFIGURE_DEPENDS stand_in/*.cc)
add_library(gpu_stand_in SHARED ${sources})
set_target_properties(gpu_stand_in PROPERTIES
  OUTPUT_NAME cuda SOVERSION 1 CXX_VISIBILITY_PRESET default MUSTER_OWN_HEADERS ON
  LIBRARY_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}")
