muster_library(launch
  SOURCES agent_client.cc agent_loop.cc agent_loop_coordination.cc job_folder.cc
          node_placement.cc run_job.cc worker_count.cc worker_variables.cc
          output/console.cc output/lines.cc output/output_forwarder.cc
          policy/drill.cc policy/exit.cc policy/exit_summary.cc policy/shard_group.cc
          policy/recovery_log.cc policy/replica_nodes.cc policy/restart_policy.cc
          policy/run_summary.cc policy/supervised_replica.cc policy/supervisor.cc
          policy/supervisor_events.cc policy/supervisor_nodes.cc
          process/child_processes.cc process/orphan_reaper.cc
          process/programs.cc process/reserved_port.cc process/signals.cc process/spawn.cc
          process/standbys.cc
  USES agents checkpoint client core placement quorum server status worker)

# The standby's source becomes a string of the program, so the workers' Python needs no package.
file(READ process/standby.py standby)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS process/standby.py)
file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/generated/standby_source.h" @ONLY CONTENT [[
#pragma once
inline constexpr const char* kStandbySource = R"file(@standby@)file";
]])
