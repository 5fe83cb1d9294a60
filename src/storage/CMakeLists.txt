muster_library(storage
  SOURCES election.cc etcd_client.cc etcd_storage.cc journal.cc quorum_record.cc state_directory.cc
  USES coordination quorum wire
  PRIVATE PkgConfig::xxhash)
