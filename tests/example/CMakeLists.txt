muster_test(install_packages_test SOURCES install_packages_test.cc LABEL e2e)
file(CREATE_LINK "${PROJECT_SOURCE_DIR}/scripts" "${PROJECT_BINARY_DIR}/scripts" SYMBOLIC)

if(NOT MUSTER_BUILD_EXAMPLES)
  return()
endif()

muster_test(example_model_test SOURCES dataset_test.cc model_test.cc LINKS fashion_mnist_model LABEL logic)
if(MUSTER_SANITIZE)
  target_sources(example_model_test PRIVATE "${PROJECT_SOURCE_DIR}/examples/fashion_mnist/model.cc")
endif()
muster_test(example_training_test SOURCES checkpoint_test.cc training_test.cc
  LINKS nlohmann_json::nlohmann_json NEEDS fashion_mnist muster_cli LABEL e2e)
