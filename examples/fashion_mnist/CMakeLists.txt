# The data and the model know nothing of Muster.
add_library(fashion_mnist_model STATIC dataset.cc file_reader.cc model.cc)
target_include_directories(fashion_mnist_model PUBLIC .)
target_link_libraries(fashion_mnist_model
  PUBLIC absl::statusor Eigen3::Eigen ZLIB::ZLIB
  PRIVATE absl::str_format PkgConfig::xxhash)
target_compile_definitions(fashion_mnist_model PUBLIC
  EIGEN_NO_CPUID  # Cutting matrix products to fit each CPU's caches would change their bits.
  EIGEN_MALLOC_ALREADY_ALIGNED=0)  # One allocator, whether or not a file is sanitized.
# Eigen is tens of times slower when it is unoptimized or sanitized. The model's own tests compile
# this file again, with the sanitizers.
set_source_files_properties(model.cc PROPERTIES COMPILE_OPTIONS "-O2;-fno-sanitize=all")
set_target_properties(fashion_mnist_model PROPERTIES MUSTER_OWN_HEADERS ON)

add_executable(fashion_mnist flags.cc main.cc reporter.cc)
target_link_libraries(fashion_mnist
  PRIVATE Muster::muster fashion_mnist_model absl::str_format absl::time CLI11::CLI11)
muster_program(fashion_mnist fashion-mnist)
