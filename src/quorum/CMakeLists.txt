muster_library(quorum
  SOURCES admission.cc decisions.cc events.cc followers.cc formation.cc history.cc inquiries.cc
          job_machine.cc livelock_guard.cc member_machine.cc monitoring.cc options.cc
          quorum_machine.cc recovery_plan.cc roster.cc
  USES base
  PUBLIC absl::btree)
