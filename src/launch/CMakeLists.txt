muster_library(launch
  SOURCES
    # Policy, without I/O.
    drill.cc exit.cc gang.cc lines.cc recovery_log.cc restart_policy.cc run_summary.cc
    supervisor.cc supervisor_fleet.cc verdict.cc worker.cc worker_variables.cc
    # Processes, signals and output.
    console.cc family.cc guardian.cc job_folder.cc process_tree.cc programs.cc relay.cc
    reserved_port.cc run_job.cc runner.cc signals.cc spawn.cc
    # The coordinator and the other hosts.
    liaison.cc runner_fleet.cc site.cc
  USES base net cluster quorum fleet checkpoint coordinator server client)
