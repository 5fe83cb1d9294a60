# The programs that this folder's scripts start. The scripts build them; `all` does not.

set(MUSTER_PEERS "" CACHE PATH "The folder in which scripts/install-peers installs")

function(muster_bench_program name source)
  add_executable(${name} EXCLUDE_FROM_ALL ${source})
  target_include_directories(${name} PRIVATE "${PROJECT_SOURCE_DIR}/src")
  target_link_libraries(${name} PRIVATE ${ARGN})
  set_target_properties(${name} PROPERTIES MUSTER_OWN_HEADERS ON)
endfunction()

# For the programs whose sums are compiled here, rather than in a library.
set(fastest -O3 -march=native)

muster_bench_program(muster_rank muster_rank.cc muster_collective)
muster_bench_program(delay_line delay_line.cc)
muster_bench_program(bare_loop bare_loop.cc)
target_compile_options(bare_loop PRIVATE ${fastest})

find_library(MUSTER_GLOO gloo)
if(MUSTER_GLOO)
  muster_bench_program(gloo_peer gloo_peer.cc ${MUSTER_GLOO} Threads::Threads)
  target_compile_options(gloo_peer PRIVATE ${fastest})
endif()

function(muster_mpich_program name prefix)
  if(EXISTS "${prefix}/lib/libmpi.so")
    muster_bench_program(${name} mpi_peer.cc "${prefix}/lib/libmpi.so")
    target_include_directories(${name} SYSTEM PRIVATE "${prefix}/include")
    target_compile_definitions(${name} PRIVATE MPICH_SKIP_MPICXX)
  endif()
endfunction()

muster_mpich_program(mpich_peer "${MUSTER_PEERS}/mpich")
muster_mpich_program(intel_peer "${MUSTER_PEERS}/intel-mpi")

# Debian's openmpi-bin has the compiler wrapper without the headers, which is fatal to FindMPI.
execute_process(COMMAND mpicxx --showme:incdirs OUTPUT_VARIABLE mpi_headers ERROR_QUIET)
string(REGEX MATCH "^/[^ \n]*" mpi_headers "${mpi_headers}")
if(EXISTS "${mpi_headers}")
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET COMPONENTS CXX)
endif()
if(MPI_CXX_FOUND)
  muster_bench_program(openmpi_peer mpi_peer.cc MPI::MPI_CXX)
endif()
