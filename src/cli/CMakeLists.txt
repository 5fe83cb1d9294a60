# The `muster` command. command.h says how to add a subcommand.
muster_view(view cli .)

add_executable(muster_cli
  bench.cc
  bench/ranks.cc
  command.cc
  completion.cc
  coordinator_flags.cc
  doctor.cc
  drain.cc
  env.cc
  lighthouse.cc
  main.cc
  parser.cc
  run.cc
  serve.cc
  status.cc
)
target_include_directories(muster_cli PRIVATE "${view}")
target_link_libraries(muster_cli PRIVATE
  CLI11::CLI11
  muster_base
  muster_client
  muster_collective
  muster_doctor
  muster_launch
  muster_placement
  nlohmann_json::nlohmann_json
)
set_source_files_properties(parser.cc PROPERTIES
  COMPILE_DEFINITIONS MUSTER_VERSION="${PROJECT_VERSION}")
muster_program(muster_cli muster)
