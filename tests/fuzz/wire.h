#pragma once

#include <optional>
#include <string>
#include <vector>

#include "fuzz/target.h"
#include "protocol/quorum/last_quorum.h"
#include "protocol/status/report.h"
#include "protocol/store/store_machine.h"
#include "rpc/codec/session.h"

// The parts of the target "wire". Each piece after the first is a message or some other event,
// which goes through its decoder and then to a state machine.
namespace muster::fuzz {

enum WireKind : std::uint8_t {
  kToCoordinator,
  kToMember,
  kToStore,
  kToLighthouse,
  kToManager,
  kToShard,
  kToClient,
};

// What a piece's kind is in a series that has no other use for it.
inline constexpr std::uint8_t kTimePasses = 0;
inline absl::Duration TimeOf(const Piece& piece) {
  return absl::Milliseconds(10) * piece.option * piece.option;
}

// These two start from what a coordinator had stored, and so serve the target "storage" too.
bool ToCoordinator(const Input& input, const std::optional<DurableState>& stored);
bool ToStore(const Input& input, const std::vector<store::Record>& stored);
bool ToMember(const Input& input);
bool ToLighthouse(const Input& input);
bool ToManager(const Input& input);

std::vector<Input> TrainingSeeds();  // For the coordinator, and then for a member.
std::vector<Input> StoreSeeds();
std::vector<Input> TorchftSeeds();

// If it waits for values that `messages` lacks, it gets up to a few short ones.
template <typename Whole>
absl::StatusOr<Whole> ReadWhole(const session::Messages& messages) {
  session::Reader<Whole> reader;
  for (std::size_t i = 0; i < messages.size() + 8; ++i) {
    auto whole = reader.Add(i < messages.size() ? std::string(messages[i]) : "value");
    if (!whole.ok()) return whole.status();
    if (*whole) return **std::move(whole);
  }
  return session::Malformed();
}

// Shows it in every way that `muster status` and the pages do.
void RequireShowable(const status::Report& report);

}  // namespace muster::fuzz
