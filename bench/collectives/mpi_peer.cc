// Times the collectives of the MPI that it is built with.
//
//   mpirun -n 2 --bind-to none PROGRAM [--counted] [--probe-heap] CASE...
//
// --counted takes MPI_Reduce_scatter for MPI_Reduce_scatter_block, which has other algorithms.
// --probe-heap prints whether a large array lies in shared memory.

#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <initializer_list>
#include <sstream>
#include <string>
#include <vector>

#include <mpi.h>

#include "rank_program.h"

namespace muster::bench {
namespace {

class MpiGroup final : public cli::BenchGroup {
 public:
  MpiGroup(int ranks, bool counted) : ranks_(ranks), counted_(counted) {}

  bool Max(double& value) override {
    return MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD) ==
           MPI_SUCCESS;
  }

  bool Sum(Floats data) override {
    return MPI_Allreduce(MPI_IN_PLACE, data.data(), Count(data), MPI_FLOAT, MPI_SUM,
                         MPI_COMM_WORLD) == MPI_SUCCESS;
  }

  bool Broadcast(Floats data, int root) override {
    return MPI_Bcast(data.data(), Count(data), MPI_FLOAT, root, MPI_COMM_WORLD) == MPI_SUCCESS;
  }

  bool Allgather(Floats input, Floats output) override {
    return MPI_Allgather(input.data(), Count(input), MPI_FLOAT, output.data(), Count(input),
                         MPI_FLOAT, MPI_COMM_WORLD) == MPI_SUCCESS;
  }

  bool ReduceScatter(Floats input, Floats output) override {
    if (!counted_) {
      return MPI_Reduce_scatter_block(input.data(), output.data(), Count(output), MPI_FLOAT,
                                      MPI_SUM, MPI_COMM_WORLD) == MPI_SUCCESS;
    }
    counts_.assign(ranks_, Count(output));
    return MPI_Reduce_scatter(input.data(), output.data(), counts_.data(), MPI_FLOAT, MPI_SUM,
                              MPI_COMM_WORLD) == MPI_SUCCESS;
  }

  bool AllToAll(Floats input, Floats output) override {
    const int part = Count(input) / ranks_;
    return MPI_Alltoall(input.data(), part, MPI_FLOAT, output.data(), part, MPI_FLOAT,
                        MPI_COMM_WORLD) == MPI_SUCCESS;
  }

 private:
  static int Count(Floats data) { return static_cast<int>(data.size()); }

  int ranks_;
  bool counted_;
  std::vector<int> counts_;
};

int FromLauncher(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    // NOLINTNEXTLINE(concurrency-mt-unsafe): no threads yet.
    if (const char* value = std::getenv(name)) return std::stoi(value);
  }
  Fail("start this program with mpirun");
}

bool IsShared(const void* data) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    std::uintptr_t begin = 0;
    std::uintptr_t end = 0;
    char dash = 0;
    std::string permissions;
    std::istringstream(line) >> std::hex >> begin >> dash >> end >> permissions;
    if (begin <= address && address < end) return permissions.ends_with('s');
  }
  return false;
}

void Run(const Arguments& arguments) {
  const int rank = FromLauncher({"OMPI_COMM_WORLD_RANK", "PMI_RANK"});
  const int ranks = FromLauncher({"OMPI_COMM_WORLD_SIZE", "PMI_SIZE"});
  // Before MPI_Init, so that its buffers are first touched from the processor that will use them.
  cli::BindToProcessor(rank, ranks);
  MPI_Init(nullptr, nullptr);
  if (rank == 0 && arguments.Has("--probe-heap")) {
    const std::vector<float> array(1 << 22);
    std::cout << R"({"shared":)" << std::boolalpha << IsShared(array.data()) << "}\n";
  }
  MpiGroup group(ranks, arguments.Has("--counted"));
  TimeCases(group, arguments, rank, ranks);
  MPI_Finalize();
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) { muster::bench::Run({argc, argv}); }
