muster_library(placement
  SOURCES cloud.cc detectors.cc kubeflow.cc mpi.cc pals.cc placement.cc port_agreement.cc signs.cc
          slurm.cc variables.cc
  USES net
  PRIVATE PkgConfig::xxhash)
