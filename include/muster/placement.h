#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

// Finds a process's place in its job from what its launcher put in the environment:
//
//   absl::StatusOr<muster::Placement> placement = muster::Detect(muster::Environment::OfProcess());
//
// docs/launchers.md has the rules for each launcher.
namespace muster {

// A set of environment variables.
class Environment {
 public:
  using Variables = std::map<std::string, std::string>;

  Environment() = default;
  explicit Environment(Variables variables) : variables_(std::move(variables)) {}

  // A copy of this process's variables.
  static Environment OfProcess();

  // An empty variable counts as unset. Get drops surrounding white space first.
  std::optional<std::string> Get(const std::string& name) const;
  std::optional<std::string> GetExact(const std::string& name) const;
  bool Has(const std::string& name) const { return GetExact(name).has_value(); }

 private:
  Variables variables_;
};

// What the program says itself. Each value that is set wins over the environment's, which is then
// not read and so cannot cause an error.
struct ExplicitPlacement {
  std::optional<std::string> coordinator;  // "host:port", or ":port" to keep the detected host.
  std::optional<int> rank;
  std::optional<int> world_size;
  std::optional<int> local_rank;
};

// A process's place in its job.
struct Placement {
  // For each value, the variables that it came from, or "argument". Empty for a default.
  struct Sources {
    std::vector<std::string> rank;
    std::vector<std::string> world_size;
    std::vector<std::string> local_rank;
    std::vector<std::string> coordinator;
  };

  std::string launcher = "none";  // The name of the detector that was chosen.
  int rank = 0;
  int world_size = 1;
  int local_rank = 0;

  // "host:port". Absent if the process is alone and was given none, or if `port_to_be_agreed`.
  std::optional<std::string> coordinator;
  // Further addresses, to be tried too. If `coordinator_host_given`, they are the rest of a list
  // "a:1,b:2" of coordinators that elect a leader. Otherwise they lead to the same one.
  std::vector<std::string> other_addresses;
  // The host was named by an argument or MUSTER_COORDINATOR, and not derived from the launcher.
  bool coordinator_host_given = false;
  // All ranks are on this host, but the launcher gives them nothing to derive a port from. The one
  // that hosts the coordinator picks a port of 127.0.0.1, and has to tell the others.
  bool port_to_be_agreed = false;
  // This is the one process of the job that hosts the coordinator, unless another is provided.
  bool hosts_coordinator = true;

  // The same on all ranks, and tells jobs apart as far as the launcher allows. It is no secret,
  // may be empty, and has at most 200 bytes.
  std::string job_id;
  // All ranks are known to be on this host.
  bool single_host = false;

  std::vector<std::string> warnings;
  Sources sources;
  // The names of later detectors that matched too: usually the launchers around this one.
  std::vector<std::string> also_matched;
};

// A value, and the variables that it came from.
template <typename T>
struct Sourced {
  T value;
  std::vector<std::string> variables;
};

// What a detector makes of an environment. Each part fails on its own, with an error that names the
// variable, and Detect reports only the errors of parts that it needs. A part that is left as it is
// means that the launcher does not give it.
struct LauncherReading {
  template <typename T>
  using Part = std::optional<absl::StatusOr<Sourced<T>>>;

  Part<std::int64_t> rank;
  Part<std::int64_t> world_size;
  Part<std::int64_t> local_rank;
  Part<std::vector<std::string>> hosts;  // The coordinator's, best first. IPv6 has no brackets.
  Part<std::int64_t> port;

  std::string job_id;
  std::optional<std::int64_t> local_size;  // How many ranks are on this host.
  std::optional<bool> hosts_coordinator;   // By default, rank 0 does.
  bool port_to_be_agreed = false;          // In place of `port`.
};

// Recognizes one launcher.
struct Detector {
  std::string name;
  std::function<bool(const Environment&)> matches;
  // Called only if `matches`. `known` has the values that arguments or MUSTER_ variables replace,
  // for a launcher whose other values depend on them.
  std::function<LauncherReading(const Environment&, const ExplicitPlacement& known)> read;
};

// For detectors: the variable as decimal digits, or an error that names it.
absl::StatusOr<Sourced<std::int64_t>> ReadNumber(const Environment& environment,
                                                 const std::string& name);

// muster, torchrun, Open MPI, MPICH, Slurm, TPU, Kubernetes and PALS. A launcher comes before those
// that it can run inside.
std::vector<Detector> DefaultDetectors();

// Uses the first detector that matches; with none, the process is alone. Touches no file, socket or
// name service.
// InvalidArgument: a value is missing or malformed, or the process would be alone but has signs of
// a larger job. The message names the variables and the remedy.
absl::StatusOr<Placement> Detect(const Environment& environment,
                                 const ExplicitPlacement& given = {},
                                 const std::vector<Detector>& detectors = DefaultDetectors());

}  // namespace muster
