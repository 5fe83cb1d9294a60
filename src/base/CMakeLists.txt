muster_library(base
  SOURCES cancellation.cc huge_pages.cc interrupt.cc log.cc log_appender.cc memory.cc path.cc
          posix.cc process_tree.cc random.cc release.cc signals.cc spin_wait.cc text.cc time.cc
          wait.cc
  PUBLIC absl::cord absl::status absl::statusor absl::strings absl::str_format absl::time Threads::Threads
  PRIVATE OpenSSL::Crypto)
set_source_files_properties(release.cc PROPERTIES
  COMPILE_DEFINITIONS MUSTER_VERSION="${PROJECT_VERSION}")
