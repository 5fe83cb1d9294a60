muster_library(checkpoint
  SOURCES files.cc folder.cc folder_lock.cc manifest.cc part_files.cc parts.cc pruning.cc
          reader.cc safetensors.cc snapshot.cc stop_record.cc writer.cc
  USES state
  PRIVATE PkgConfig::xxhash)
