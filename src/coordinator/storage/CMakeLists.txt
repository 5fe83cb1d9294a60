muster_library(storage
  SOURCES election.cc etcd_client.cc etcd_storage.cc journal.cc ownership.cc quorum_record.cc
          checksummed_record.cc state_directory.cc
  USES codec grpc quorum store
  PRIVATE OpenSSL::Crypto PkgConfig::xxhash)
