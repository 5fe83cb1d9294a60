#include "collective/settings.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <optional>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "base/checks.h"
#include "base/limits.h"
#include "base/posix.h"
#include "base/status.h"
#include "base/text.h"
#include "net/dialer.h"
#include "net/token.h"

namespace muster {
namespace {

// Up to here, the first large allreduce would open every link anyway.
constexpr int kLargestFullMesh = 8;

// By the numbers of the enumerators.
constexpr std::array kTransports = {"auto", "tcp", "shm"};
constexpr std::array kAlgorithms = {"auto", "direct",      "star", "scatter",  "ring",
                                    "log",  "log-scatter", "tree", "per-host", "halving"};

absl::Status Validate(const Communicator::Options& options) {
  const std::ptrdiff_t world = std::ssize(options.addresses);
  if (world < 1 || world > kMaxRanks) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a communicator needs 1 to %d addresses, one for each rank, not %d", kMaxRanks, world));
  }
  if (options.rank < 0 || options.rank >= world) {
    return absl::InvalidArgumentError(
        absl::StrFormat("rank %d is not among the %d addresses", options.rank, world));
  }
  MUSTER_RETURN_IF_ERROR(CheckTimeouts({{"a communicator's timeout", options.timeout}}));
  if (options.connections < 0 || options.connections > Communicator::kMaxConnections) {
    return absl::InvalidArgumentError(absl::StrFormat("a link has 1 to %d connections, not %d",
                                                      Communicator::kMaxConnections,
                                                      options.connections));
  }
  if (options.transport > Transport::kSharedMemory || options.algorithm > Algorithm::kHalving) {
    return absl::InvalidArgumentError("the transport or the algorithm is unknown");
  }
  std::vector<int> names = options.rank_names;
  std::ranges::sort(names);
  if (!names.empty() &&
      (std::ssize(names) != world || names.front() < 0 || names.back() >= kMaxRanks ||
       std::ranges::adjacent_find(names) != names.end())) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "rank_names must be %d different ranks from 0 to %d", world, kMaxRanks - 1));
  }
  return absl::OkStatus();
}

// Replaces a `choice` of kAuto by what the variable says, if it is set.
template <typename Enum, std::size_t kCount>
absl::Status ChooseByVariable(const char* variable, const std::array<const char*, kCount>& names,
                              Enum& choice) {
  const std::optional<std::string> value = GetEnv(variable);
  if (choice != Enum::kAuto || !value) return absl::OkStatus();
  const auto* name = std::ranges::find_if(
      names, [&value](const char* each) { return absl::EqualsIgnoreCase(*value, each); });
  if (name == names.end()) {
    return absl::InvalidArgumentError(
        absl::StrFormat("%s is %s; set it to %s or auto", variable, Quoted(*value),
                        absl::StrJoin(names.begin() + 1, names.end(), ", ")));
  }
  choice = static_cast<Enum>(name - names.begin());
  return absl::OkStatus();
}

absl::Status ChooseConnections(int& connections) {
  if (connections != 0) return absl::OkStatus();
  const std::string value = GetEnv("MUSTER_CONNECTIONS").value_or("1");
  if (absl::SimpleAtoi(value, &connections) && connections >= 1 &&
      connections <= Communicator::kMaxConnections) {
    return absl::OkStatus();
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("MUSTER_CONNECTIONS is %s; set it to a number from 1 to %d", Quoted(value),
                      Communicator::kMaxConnections));
}

Purpose PurposeOf(int connection) {
  if (connection < 2) return connection == 0 ? Purpose::kCollective : Purpose::kCollectiveData;
  return static_cast<Purpose>(static_cast<int>(Purpose::kMoreCollectiveData) + connection - 1);
}

}  // namespace

const char* NameOf(Algorithm algorithm) {
  if (algorithm == Algorithm::kShared) return "shared";
  const auto index = static_cast<std::size_t>(algorithm);
  return index < kAlgorithms.size() ? kAlgorithms[index] : "unknown";
}

absl::StatusOr<Settings> Settings::From(const Communicator::Options& options) {
  MUSTER_RETURN_IF_ERROR(Validate(options));
  Settings settings = {options};
  MUSTER_RETURN_IF_ERROR(ChooseByVariable("MUSTER_TRANSPORT", kTransports, settings.transport));
  MUSTER_RETURN_IF_ERROR(ChooseByVariable("MUSTER_ALGORITHM", kAlgorithms, settings.algorithm));
  MUSTER_RETURN_IF_ERROR(ChooseConnections(settings.connections));
  if (settings.size() > 1) {
    MUSTER_ASSIGN_OR_RETURN(const Token token, FindToken(options.token));
    settings.token = token.secret;
  }
  return settings;
}

absl::Status Settings::CannotConnect(int position, absl::StatusCode code,
                                     absl::string_view why) const {
  return muster::CannotConnect(NameOf(rank), PeerAt(position), code, why);
}

Settings Settings::Among(std::span<const int> positions) const {
  Settings part = *this;
  part.kept = nullptr;
  part.addresses.clear();
  part.rank_names.clear();
  for (const int position : positions) {
    if (position == rank) part.rank = part.size();
    part.addresses.push_back(addresses[position]);
    part.rank_names.push_back(NameOf(position));
  }
  return part;
}

Rendezvous Settings::PlanFor(int connection) const {
  std::string terms = absl::StrFormat("%d ranks and transport %s", size(),
                                      kTransports[static_cast<std::size_t>(transport)]);
  if (connections > 1) absl::StrAppendFormat(&terms, " with %d connections", connections);
  return {.token = token,
          .purpose = PurposeOf(connection),
          .generation = generation,
          .rank = NameOf(rank),
          .timeout = timeout,
          .cancellation = cancellation.get(),
          .terms = std::move(terms)};
}

bool IsFullMesh(int size) { return size <= kLargestFullMesh; }

bool AreNeighbours(int size, int one, int other) {
  const auto apart = static_cast<unsigned>(std::abs(one - other));
  return apart != 0 && (IsFullMesh(size) || std::has_single_bit(apart) ||
                        std::has_single_bit(static_cast<unsigned>(size) - apart));
}

}  // namespace muster
