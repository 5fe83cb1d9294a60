// Times the collectives through the C interface.
//
//   muster run -n 2 -- collectives_c [--quantized] [--shared] CASE...

#include <memory_resource>

#include "../../collectives/rank_program.h"
#include "muster.h"

namespace muster::bench {
namespace {

class CGroup final : public cli::BenchGroup {
 public:
  explicit CGroup(muster_communicator* own) : own_(own) {}

  bool Max(double& value) override {
    return muster_communicator_allreduce(own_, &value, 1, MUSTER_FLOAT64, MUSTER_MAX) == MUSTER_OK;
  }

  bool Sum(Floats data) override {
    return muster_communicator_allreduce(own_, data.data(), data.size(), MUSTER_FLOAT32,
                                         MUSTER_SUM) == MUSTER_OK;
  }

  bool QuantizedAverage(Floats data) override {
    return muster_communicator_allreduce_with(own_, data.data(), data.size(), MUSTER_FLOAT32,
                                              MUSTER_AVERAGE, MUSTER_QUANTIZED,
                                              nullptr) == MUSTER_OK;
  }

  bool Broadcast(Floats data, int root) override {
    return muster_communicator_broadcast(own_, data.data(), data.size(), MUSTER_FLOAT32, root,
                                         nullptr) == MUSTER_OK;
  }

  bool Allgather(Floats input, Floats output) override {
    return muster_communicator_allgather(own_, input.data(), input.size(), output.data(),
                                         output.size(), MUSTER_FLOAT32, nullptr,
                                         nullptr) == MUSTER_OK;
  }

  bool ReduceScatter(Floats input, Floats output) override {
    return muster_communicator_reduce_scatter(own_, input.data(), input.size(), output.data(),
                                              output.size(), MUSTER_FLOAT32, MUSTER_SUM,
                                              nullptr) == MUSTER_OK;
  }

  bool AllToAll(Floats input, Floats output) override {
    return muster_communicator_all_to_all(own_, input.data(), input.size(), output.data(),
                                          output.size(), MUSTER_FLOAT32, nullptr, nullptr,
                                          nullptr) == MUSTER_OK;
  }

 private:
  muster_communicator* own_;
};

class SharedMemory final : public std::pmr::memory_resource {
  void* do_allocate(std::size_t bytes, std::size_t /*alignment*/) override {
    void* memory = nullptr;
    if (muster_shared_allocate(bytes, &memory) != MUSTER_OK) Fail(muster_error_message());
    return memory;
  }
  void do_deallocate(void* memory, std::size_t /*bytes*/, std::size_t /*alignment*/) override {
    muster_shared_free(memory);
  }
  bool do_is_equal(const memory_resource& other) const noexcept override { return this == &other; }
};

void Run(const Arguments& arguments) {
  muster_job* job = nullptr;
  muster_communicator* communicator = nullptr;
  if (muster_job_initialize(nullptr, &job) != MUSTER_OK) Fail(muster_error_message());
  const int rank = muster_job_rank(job);
  const int ranks = muster_job_world_size(job);
  cli::BindToProcessor(rank, ranks);
  if (muster_job_communicator(job, nullptr, &communicator) != MUSTER_OK) {
    Fail(muster_error_message());
  }
  CGroup group(communicator);
  SharedMemory shared;
  TimeCases(group, arguments, rank, ranks,
            arguments.Has("--shared") ? &shared : std::pmr::new_delete_resource());
  muster_job_free(job);
  muster_communicator_free(communicator);
}

}  // namespace
}  // namespace muster::bench

int main(int argc, char** argv) { muster::bench::Run({argc, argv}); }
