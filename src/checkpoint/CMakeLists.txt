muster_library(checkpoint
  SOURCES draft.cc files.cc folder.cc manifest.cc part_files.cc parts.cc pruning.cc safetensors.cc
          writer.cc
  USES net
  PRIVATE PkgConfig::xxhash)
