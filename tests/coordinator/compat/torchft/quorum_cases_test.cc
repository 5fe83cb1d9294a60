// Decisions that were checked against torchft's own code. The file describes its format.

#include <algorithm>
#include <fstream>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "coordinator/compat/torchft/assignment.h"
#include "coordinator/compat/torchft/codec.h"
#include "coordinator/compat/torchft/lighthouse_machine.h"
#include "support/status.h"

namespace muster::torchft {
namespace {

using Json = nlohmann::json;

// The cases that show a weakness of torchft's, with what Muster does instead.
const std::map<std::string, Json>& Improvements() {
  static const std::map<std::string, Json> improvements = {
      // No empty quorum is issued. So none can come before, and min_replicas is not got around.
      {"shrink_only_empty_quorum", {{"quorum", nullptr}, {"quorum_id", 4}}},
      {"after_empty_quorum", {{"quorum", nullptr}, {"quorum_id", 4}}}};
  return improvements;
}

absl::Time At(const Json& milliseconds) { return absl::FromUnixMillis(milliseconds); }

QuorumMember MemberOf(const Json& json) {
  return {.replica_id = json["replica_id"],
          .address = json.value("address", ""),
          .store_address = json.value("store_address", ""),
          .step = json["step"],
          .shrink_only = json.value("shrink_only", false),
          .commit_failures = json["commit_failures"]};
}

Json Evaluate(const Json& given) {
  const Json& options = given["options"];
  Quorum previous = {.quorum_id = given["quorum_id"]};
  for (const Json& id : given["prev_quorum"]) previous.participants.push_back({id});
  LighthouseMachine machine(
      {options["min_replicas"], At(options["join_timeout_ms"]) - absl::UnixEpoch(),
       At(options["heartbeat_timeout_ms"]) - absl::UnixEpoch()},
      previous);

  std::multimap<absl::Time, std::string> heartbeats;
  for (const auto& [id, time] : given["heartbeats"].items()) heartbeats.emplace(At(time), id);
  for (const auto& [time, id] : heartbeats) EXPECT_OK(machine.Hear(time, id, 0));
  for (const Json& member : given["waiting"])
    EXPECT_OK(machine.Request(At(member["joined_ms"]), MemberOf(member)));

  Json ids;
  if (const auto quorum = machine.Decide(At(given["now_ms"]))) {
    ids = Json::array();
    for (const QuorumMember& member : quorum->participants) ids.push_back(member.replica_id);
  }
  return {{"quorum", ids}, {"quorum_id", machine.previous()->quorum_id}};
}

Json Answer(const Json& given) {
  Quorum quorum = {.quorum_id = given["quorum"]["quorum_id"]};
  for (const Json& member : given["quorum"]["participants"])
    quorum.participants.push_back(MemberOf(member));
  // Each message goes by way of its bytes, as it would.
  const auto assigned = Assign(DecodeQuorum(Encode(quorum)).value(), given["replica_id"],
                               given["group_rank"], given["init_sync"]);
  if (!assigned.ok()) return {{"error", absl::StatusCodeToString(assigned.status().code())}};
  const QuorumResult result = DecodeResult(Encode(*assigned)).value();
  const auto or_null = [](std::optional<std::int64_t> value) {
    return value ? Json(*value) : Json();
  };
  return {{"quorum_id", result.quorum_id},
          {"recover_src_manager_address", result.recover_src_manager_address},
          {"recover_src_replica_rank", or_null(result.recover_src_replica_rank)},
          {"recover_dst_replica_ranks", result.recover_dst_replica_ranks},
          {"store_address", result.store_address},
          {"max_step", result.max_step},
          {"max_replica_rank", or_null(result.max_replica_rank)},
          {"max_world_size", result.max_world_size},
          {"replica_rank", result.replica_rank},
          {"replica_world_size", result.replica_world_size},
          {"heal", result.heal},
          {"commit_failures", result.commit_failures},
          {"replica_ids", result.replica_ids}};
}

TEST(QuorumCasesTest, EachIsDecidedAsTorchftDoesExceptForTheImprovements) {
  const Json cases = Json::parse(std::ifstream("quorum_cases.json"))["cases"];
  ASSERT_EQ(cases.size(), 63);
  for (const Json& given : cases) {
    const std::string name = given["name"];
    Json expected = given["expect"];
    expected.erase("rule");
    if (const auto better = Improvements().find(name); better != Improvements().end()) {
      EXPECT_NE(better->second, expected) << name;
      expected = better->second;
    }
    EXPECT_EQ(given["kind"] == "lighthouse" ? Evaluate(given) : Answer(given), expected) << name;
  }
}

}  // namespace
}  // namespace muster::torchft
