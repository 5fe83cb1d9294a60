// The launchers' variables, and the addresses and durations of settings.
#include <array>
#include <utility>

#include <absl/strings/str_split.h>

#include "base/limits.h"
#include "base/text.h"
#include "base/time.h"
#include "coordinator/compat/torchft/codec.h"
#include "coordinator/storage/election.h"
#include "fuzz/target.h"
#include "muster/placement.h"
#include "net/address.h"

namespace muster::fuzz {
namespace {

enum Kind : std::uint8_t { kVariables, kSetting };
enum Option : std::uint8_t { kCoordinator = 1, kRank = 2, kWorldSize = 4 };  // As arguments.

void RequireAddress(const std::string& text) {
  const absl::StatusOr<HostPort> address = HostPort::Parse(text);
  RequireOk(address.status());
  Require(address->ToString() == text, "an address changed when it was read again: " + text);
}

bool Refused(const absl::Status& status) {
  RequirePrintable(status);
  Require(status.ok() || absl::IsInvalidArgument(status), status.message());
  return !status.ok();
}

// Each later piece is NAME=VALUE.
bool Variables(const Input& input) {
  Environment::Variables variables;
  for (const Piece& piece : std::span(input).subspan(1)) {
    variables.insert(
        std::pair<std::string, std::string>(absl::StrSplit(piece.body, absl::MaxSplits('=', 1))));
  }
  const auto& [kind, option, text] = input[0];
  ExplicitPlacement given;
  if ((option & kCoordinator) != 0) given.coordinator = text;
  if ((option & kRank) != 0) given.rank = option / 8 % 4 - 1;
  if ((option & kWorldSize) != 0) given.world_size = option / 32;

  const absl::StatusOr<Placement> found = Detect(Environment(std::move(variables)), given);
  if (Refused(found.status())) return false;
  Require(found->rank >= 0 && found->rank < found->world_size && found->world_size <= kMaxRanks &&
              found->local_rank >= 0 && found->local_rank < kMaxRanks,
          "a rank is out of range");
  Require(found->job_id.size() <= 200 && Printable(found->job_id) == found->job_id, found->job_id);
  Require(found->coordinator || found->port_to_be_agreed || found->world_size == 1,
          "several ranks have no way to meet");
  if (found->coordinator) RequireAddress(*found->coordinator);
  for (const std::string& address : found->other_addresses) RequireAddress(address);
  return true;
}

// The same text goes to each of the parsers.
bool Setting(const Input& input) {
  const std::string& text = input[0].body;
  bool accepted = !Refused(Cidr::Parse(text).status());
  if (const auto addresses = ParseAddressList(text); !Refused(addresses.status())) {
    for (const HostPort& address : *addresses) RequireAddress(address.ToString());
    accepted = true;
  }
  if (const auto address = torchft::ParseUri(text); !Refused(address.status())) {
    RequireAddress(address->ToString());
    accepted = true;
  }
  if (EtcdOptions etcd; !Refused(etcd.ParseUrls(text))) {
    for (const HostPort& address : etcd.members) RequireAddress(address.ToString());
    accepted = true;
  }
  if (const auto duration = ParseDuration(text); !Refused(duration.status())) {
    Require(*duration >= absl::ZeroDuration(), "a duration is negative");
    RequireOk(ParseDuration(HumanDuration(*duration)).status());
    accepted = true;
  }
  return accepted;
}

bool Run(const Input& input) {
  return input[0].kind % 2 == kVariables ? Variables(input) : Setting(input);
}

std::vector<Input> Seeds() {
  constexpr std::array kLaunches = {
      "MUSTER_RANK=1 MUSTER_WORLD_SIZE=2 MUSTER_LOCAL_RANK=1 MUSTER_COORDINATOR=a:1,[::1]:2",
      "TORCHELASTIC_RUN_ID=x RANK=1 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 "
      "MASTER_ADDR=node1 MASTER_PORT=29500",
      "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_RANK=1 "
      "OMPI_MCA_orte_hnp_uri=1531576320.0;tcp://10.0.0.5,127.0.0.1:34911;tcp6://[fe80::1%e0]:1",
      "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
      "PMIX_NAMESPACE=n PMIX_SERVER_URI41=prterun-gpu-a01-14324@0.1;tcp4://127.0.0.1:4321",
      "MPI_LOCALRANKID=1 MPI_LOCALNRANKS=2 PMI_RANK=1 PMI_ID=1 PMI_SIZE=4 SLURM_JOB_ID=7 "
      "SLURM_JOB_NODELIST=a[1-2]",
      "SLURM_STEP_NODELIST=b[1-2]c[03,05],d7 SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_PROCID=1 "
      "SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=2 SLURM_NODEID=0 SLURM_LOCALID=1",
      "TPU_WORKER_HOSTNAMES=a,b TPU_PROCESS_ADDRESSES=a:8471,b:8471 TPU_WORKER_ID=1 "
      "MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=1 MEGASCALE_COORDINATOR_ADDRESS=c:8080",
      "KUBERNETES_SERVICE_HOST=k RANK=1 WORLD_SIZE=8 PET_NNODES=2 MASTER_ADDR=m MASTER_PORT=1",
      "PET_NNODES=2:2 PET_NODE_RANK=1 PET_RDZV_ENDPOINT=[::1]:2 PET_MASTER_ADDR=m "
      "PET_MASTER_PORT=1",
      "PALS_RANKID=1 PALS_APID=a PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=2 PMI_SIZE=4 MASTER_ADDR=m",
      R"(FLUX_TASK_RANK=0 FLUX_JOB_SIZE=1 SM_HOSTS=["a"] TF_CONFIG={"cluster":{"chief":["a:1"]}})",
      "JOB_COMPLETION_INDEX=1 MUSTER_JOB_INDEX=1 MUSTER_PODS_PER_JOB=2 MUSTER_WORLD_SIZE=4 "
      "MUSTER_COORDINATOR=job-0:7000"};
  std::vector<Input> seeds;
  for (const char* launch : kLaunches) {
    Input& seed = seeds.emplace_back(Input{{kVariables, 0, ":7000"}});
    for (const absl::string_view variable : absl::StrSplit(launch, ' ')) {
      seed.push_back({.body = std::string(variable)});
    }
  }
  for (const char* setting : {"a:1,[::1]:2", "10.0.0.0/8", "fd00::/8", "1h30m", "never",
                              "http://node1/path", "https://a:2379,https://b:2379"}) {
    seeds.push_back({{kSetting, 0, setting}});
  }
  return seeds;
}

}  // namespace

Target LauncherTarget() { return {"launcher", Seeds, Run}; }

}  // namespace muster::fuzz
