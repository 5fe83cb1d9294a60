#pragma once

// The options that C and Python both pass under their C++ names. A binding gives a macro `X` that
// makes one field into an expression. A new option goes here, in its C++ struct, and in muster.h;
// tests/languages/test_bindings.py then finds what Python's signature and Julia's struct lack.

#define MUSTER_REPLICA_OPTIONS(X)                                                              \
  X(coordinator), X(token), X(bind_address), X(rank), X(world_size), X(transport), X(hosting), \
      X(initial_step), X(hash_interval), X(connect_timeout), X(collective_timeout),            \
      X(quorum_timeout), X(coordinator_timeout), X(shutdown_timeout), X(checkpoint_dir),       \
      X(checkpoint_every), X(checkpoints_kept), X(ranks_per_replica), X(leave_timeout),        \
      X(leave_on_sigterm), X(runtime_handles_sigint), X(checkpoint_interval),                  \
      X(heal_in_background), X(shares_by_speed)

#define MUSTER_JOB_OPTIONS(X)                                                                    \
  X(coordinator), X(token), X(launcher), X(bind_address), X(rank), X(world_size), X(local_rank), \
      X(hosting), X(initialization_timeout), X(shutdown_timeout), X(heartbeat_timeout),          \
      X(recoverable)

#define MUSTER_SERVICE_OPTIONS(X)                                                           \
  X(bind_address), X(token), X(allow), X(node_count), X(recoverable), X(heartbeat_timeout), \
      X(registration_timeout), X(shutdown_timeout)

#define MUSTER_CLIENT_OPTIONS(X)                                                                  \
  X(address), X(token), X(node_id), X(node_count), X(rpc_timeout), X(init_timeout),               \
      X(shutdown_timeout), X(heartbeat_timeout), X(heartbeat_interval), X(max_missed_heartbeats), \
      X(compression), X(shutdown_on_destruction), X(poll_for_errors)
