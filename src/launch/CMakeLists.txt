muster_library(launch
  SOURCES
    # Policy, without I/O.
    drill.cc exit.cc gang.cc lines.cc recovery_log.cc restart_policy.cc supervisor.cc verdict.cc
    worker.cc
    # Processes, signals and output.
    console.cc family.cc guardian.cc process_tree.cc relay.cc reserved_port.cc run_job.cc signals.cc
    spawn.cc
  USES base net quorum coordinator server)
