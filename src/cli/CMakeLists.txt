# The `muster` command. command.h says how to add a subcommand.
muster_view(view cli .)

# The Python package runs `muster checkpoint` itself, as only it can open a URL.
muster_library(commands
  SOURCES checkpoint.cc command.cc parser.cc
  USES checkpoint
  PRIVATE CLI11::CLI11)

add_executable(muster_cli
  bench.cc
  completion.cc
  coordinator_flags.cc
  dashboard.cc
  doctor.cc
  drain.cc
  env.cc
  job_choice.cc
  lighthouse.cc
  main.cc
  restart.cc
  run.cc
  serve.cc
  status.cc
)
target_include_directories(muster_cli PRIVATE "${view}")
target_link_libraries(muster_cli PRIVATE
  muster_base
  muster_client
  muster_collective
  muster_commands
  muster_doctor
  muster_launch
  muster_placement
  muster_worker
  nlohmann_json::nlohmann_json
)
muster_program(muster_cli muster)
