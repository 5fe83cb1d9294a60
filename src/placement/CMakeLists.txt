muster_library(placement
  SOURCES cloud.cc detectors.cc mpi.cc placement.cc port_agreement.cc slurm.cc variables.cc
  USES net
  PRIVATE PkgConfig::xxhash)
