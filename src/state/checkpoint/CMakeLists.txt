muster_library(checkpoint
  SOURCES directories.cc export.cc folder.cc folder_lock.cc local_file_store.cc lock_file.cc
          manifest.cc names.cc part_writer.cc pruning.cc reader.cc resharding.cc safetensors.cc
          stop_record.cc file_store.cc stored_checkpoint.cc writer.cc
  USES state
  PRIVATE PkgConfig::xxhash)
