muster_library(collective
  SOURCES allgather_bytes.cc arguments.cc backoff.cc borrowed_port.cc communicator.cc connect.cc
          control_channel.cc cost_model.cc failure.cc farewell.cc fold.cc frame.cc group.cc
          inquest.cc link_opener.cc mesh.cc movement.cc quantize.cc recorder.cc reduction.cc
          ring_reduction.cc roster.cc scatter_reduction.cc settings.cc setup_channel.cc
          shm_handover.cc shm_link.cc shm_segment.cc tcp_link.cc topology.cc worker.cc
  USES base net
  PRIVATE hwy::hwy OpenSSL::Crypto)

# A fused multiply-add rounds once where other processors round twice, and ranks must agree on both
# the results and the costs.
set_source_files_properties(cost_model.cc fold.cc quantize.cc PROPERTIES
  COMPILE_OPTIONS -ffp-contract=off)
