#include "muster/job.h"

#include <string>
#include <vector>

#include "capi/arguments.h"
#include "capi/call.h"
#include "capi/member.h"
#include "worker/bootstrap/config.h"

namespace capi = muster::capi;
using capi::DurationOf;
using muster::Job;

struct muster_job : capi::Handle<Job> {};

namespace {

muster_job_options JobDefaults() {
  const Job::Options own;
  return {.rank = -1,
          .world_size = -1,
          .local_rank = -1,
          .initialization_timeout = absl::ToDoubleSeconds(own.initialization_timeout),
          .shutdown_timeout = absl::ToDoubleSeconds(own.shutdown_timeout),
          .heartbeat_timeout = absl::ToDoubleSeconds(own.heartbeat_timeout)};
}

absl::StatusOr<Job::Options> ReadOptions(const muster_job_options* options) {
  MUSTER_ASSIGN_OR_RETURN(const auto given, capi::ReadStruct(options, JobDefaults()));
  Job::Options own = {.coordinator = capi::TextIfSet(given.coordinator),
                      .rank = capi::NumberIfSet(given.rank),
                      .world_size = capi::NumberIfSet(given.world_size),
                      .local_rank = capi::NumberIfSet(given.local_rank),
                      .token = capi::TextIfSet(given.token),
                      .launcher = capi::TextIfSet(given.launcher),
                      .bind_address = capi::TextIfSet(given.bind_address),
                      .recoverable = given.recoverable != 0};
  MUSTER_ASSIGN_OR_RETURN(own.hosting,
                          capi::EnumOf("hosting", given.hosting, muster::Hosting::kProvided));
  MUSTER_ASSIGN_OR_RETURN(own.initialization_timeout,
                          DurationOf("initialization_timeout", given.initialization_timeout));
  MUSTER_ASSIGN_OR_RETURN(own.shutdown_timeout,
                          DurationOf("shutdown_timeout", given.shutdown_timeout));
  MUSTER_ASSIGN_OR_RETURN(own.heartbeat_timeout,
                          DurationOf("heartbeat_timeout", given.heartbeat_timeout));
  return own;
}

absl::Status Write(const muster::Placement& own, muster_placement* placement) {
  MUSTER_REQUIRE(placement);
  MUSTER_RETURN_IF_ERROR(capi::CheckStructSize(placement->struct_size));
  muster_placement result = {.rank = own.rank,
                             .world_size = own.world_size,
                             .local_rank = own.local_rank,
                             .hosts_coordinator = own.hosts_coordinator ? 1 : 0};
  own.launcher.copy(result.launcher, sizeof result.launcher - 1);
  own.coordinator.value_or("").copy(result.coordinator, sizeof result.coordinator - 1);
  capi::WriteStruct(result, placement, placement->struct_size);
  return absl::OkStatus();
}

}  // namespace

void muster_job_options_init(muster_job_options* options, size_t size) {
  capi::WriteStruct(JobDefaults(), options, size);
}

muster_code muster_matching_launchers(muster_list** out) {
  return capi::Make(out, []() -> absl::StatusOr<capi::Items> {
    const muster::Environment environment = muster::Environment::OfProcess();
    capi::Items names;
    for (const muster::Detector& detector : muster::DefaultDetectors()) {
      if (detector.matches(environment)) names.push_back(detector.name);
    }
    return names;
  });
}

muster_code muster_detect(const muster_job_options* options, muster_placement* placement) {
  return capi::Run([&]() -> absl::Status {
    MUSTER_ASSIGN_OR_RETURN(const Job::Options own, ReadOptions(options));
    MUSTER_ASSIGN_OR_RETURN(const auto detectors,
                            muster::ChooseDetectors(own.detectors, own.launcher));
    MUSTER_ASSIGN_OR_RETURN(
        const muster::Placement found,
        muster::Detect(muster::Environment::OfProcess(),
                       {own.coordinator, own.rank, own.world_size, own.local_rank}, detectors));
    return Write(found, placement);
  });
}

muster_code muster_job_initialize(const muster_job_options* options, muster_job** out) {
  return capi::Make(out, [&]() -> absl::StatusOr<Job> {
    MUSTER_ASSIGN_OR_RETURN(const Job::Options own, ReadOptions(options));
    return Job::Initialize(own);
  });
}

int muster_job_is_initialized() { return Job::IsInitialized() ? 1 : 0; }

int32_t muster_job_rank(const muster_job* job) { return job != nullptr ? job->object.rank() : -1; }

int32_t muster_job_world_size(const muster_job* job) {
  return job != nullptr ? job->object.world_size() : -1;
}

muster_code muster_job_placement(const muster_job* job, muster_placement* placement) {
  return capi::On(job, [&](const Job& own) { return Write(own.placement(), placement); });
}

muster_code muster_job_health(const muster_job* job) { return capi::HealthOf(job); }

muster_code muster_job_store(const muster_job* job, muster_store** out) {
  return capi::StoreOf(job, out);
}

muster_code muster_job_barrier(const muster_job* job, const char* name, double timeout,
                               const int32_t* ranks, size_t count) {
  return capi::Barrier(job, name, timeout, ranks, count);
}

muster_code muster_job_live_nodes(const muster_job* job, double timeout, const int32_t* ranks,
                                  size_t count, muster_list** out) {
  return capi::LiveNodes(job, timeout, ranks, count, out);
}

muster_code muster_job_communicator(const muster_job* job,
                                    const muster_communicator_options* options,
                                    muster_communicator** out) {
  return capi::MakeFrom(job, out, [&](const Job& own) -> absl::StatusOr<muster::Communicator> {
    MUSTER_ASSIGN_OR_RETURN(const auto wanted, capi::ReadCommunicatorOptions(options));
    return own.NewCommunicator({wanted.timeout, wanted.transport});
  });
}

muster_code muster_job_shutdown(muster_job* job) {
  return capi::On(job, [](Job& own) { return own.Shutdown(); });
}

muster_code muster_job_abandon(muster_job* job) {
  return capi::On(job, [](Job& own) {
    own.Abandon();
    return absl::OkStatus();
  });
}

void muster_job_free(muster_job* job) { capi::Free(job); }
