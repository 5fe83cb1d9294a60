muster_library(collective
  SOURCES arguments.cc async_queue.cc communicator.cc group.cc settings.cc
          algorithms/allgather_bytes.cc algorithms/cost_model.cc algorithms/data_movement.cc
          algorithms/halving_allreduce.cc
          algorithms/reduction.cc algorithms/ring_allreduce.cc algorithms/scatter_allreduce.cc
          algorithms/shared_allreduce.cc algorithms/topology.cc
          diagnosis/failure.cc diagnosis/flight_recorder.cc diagnosis/stall_diagnoser.cc
          transport/borrowed_port.cc transport/connect.cc transport/control_channel.cc
          transport/file_passing.cc transport/frame.cc transport/kept_connections.cc transport/link_opener.cc
          transport/peer_table.cc transport/shared_heap.cc
          transport/progress_engine.cc transport/progress_engine_offers.cc
          transport/shm_handover.cc transport/shm_link.cc
          transport/shm_segment.cc transport/tcp_link.cc
  USES kernels net
  PRIVATE OpenSSL::Crypto)

# A fused multiply-add rounds once where other processors round twice, and ranks must agree.
set_source_files_properties(algorithms/cost_model.cc PROPERTIES COMPILE_OPTIONS -ffp-contract=off)
