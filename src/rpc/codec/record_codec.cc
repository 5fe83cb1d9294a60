#include "rpc/codec/record_codec.h"

#include <limits>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "muster/v1/journal.pb.h"
#include "rpc/codec/tables.h"

namespace muster::tables {

void Table(Is<store::Record::Job> auto& job, auto& wire, Codec& codec) {
  MUSTER_FIELD(nodes, job.ranks);
  MUSTER_FIELD(failure, job.failure);
  MUSTER_FIELD(stages_begun, job.phase.begun);
  MUSTER_FIELD(stages_finished, job.phase.finished);
  codec.RequireWithin(job.ranks, 0, kMaxRanks, "number of ranks");
}

void Table(Is<store::RankInfo> auto& info, auto& wire, Codec& codec) {
  MUSTER_FIELD(id, info.rank);
  MUSTER_FIELD(state, info.state);
  MUSTER_FIELD(incarnation, info.incarnation);
  MUSTER_FIELD(error, info.error);
  codec.Require(info.state <= store::RankState::kFailed, "state of a rank");
}

void Table(Is<store::Record::Rank> auto& rank, auto& wire, Codec& codec) {
  Table(rank.info, wire, codec);
  MUSTER_FIELD(heartbeat_timeout_micros, rank.heartbeat_timeout);
  MUSTER_FIELD(generation, rank.generation);
  MUSTER_FIELD(stages_begun, rank.stages_begun);
}

void Table(Is<store::Record::Series> auto& series, auto& wire, Codec& codec) {
  MUSTER_FIELD(id, series.id);
  MUSTER_FIELD(counter, series.counter);
  MUSTER_FIELD(result, series.result);
  MUSTER_FIELD(known_from, series.known_from);
  MUSTER_FIELD(generation, series.generation);
  MUSTER_FIELD(stages_finished, series.stages_finished);
  if (auto* ranks = IfSet(series.ranks, wire.nodes_known())) MUSTER_FIELD(nodes, *ranks);
  if constexpr (kIsConst<decltype(series)>) {
    wire.set_nodes_known(series.ranks.has_value());
    for (const auto& [round, error] : series.failures) {
      auto& failure = *wire.add_failures();
      failure.set_round(round);
      codec.Write(error, *failure.mutable_error());
    }
  } else {
    for (const auto& failure : wire.failures()) {
      codec.Read(failure.error(), series.failures[failure.round()], "error");
    }
  }
}

void Table(Is<store::Delete> auto& erased, auto& wire, Codec& codec) {
  MUSTER_FIELD(key, erased.key);
  MUSTER_FIELD(has_root, erased.has_root);
}

// Without the values, which are moved, and the receipts, which share their lists.
void Table(Is<store::Record> auto& record, auto& wire, Codec& codec) {
  MUSTER_FIELD(identity, record.identity);
  MUSTER_FIELD(afresh, record.afresh);
  MUSTER_OPTIONAL(job, record.job);
  MUSTER_FIELD(replaced, record.replaced);
  MUSTER_FIELD(nodes, record.ranks);
  MUSTER_FIELD(barriers, record.barriers);
  MUSTER_OPTIONAL(erased, record.erased);
}

}  // namespace muster::tables

namespace muster::store {
namespace {

using Wire = v1::JournalRecord;

// One list of ranks is the answer to many, and is written once.
void WriteReceipts(const std::vector<Record::Receipt>& receipts, Wire& record) {
  std::map<const void*, std::uint32_t> lists;
  for (const Record::Receipt& receipt : receipts) {
    Wire::Receipt& wire = *record.add_receipts();
    wire.set_node(receipt.caller.rank);
    wire.set_incarnation(Raw(receipt.caller.incarnation));
    wire.set_ticket(receipt.request_id.number);
    wire.set_oldest(receipt.request_id.oldest);
    wire.set_number(receipt.number);
    if (!receipt.ranks) continue;
    const auto [list, is_new] = lists.emplace(receipt.ranks.get(), lists.size() + 1);
    wire.set_node_list(list->second);
    if (!is_new) continue;
    tables::Codec().Write(*receipt.ranks, *record.add_node_lists()->mutable_nodes());
  }
}

bool ReadReceipts(const Wire& record, std::vector<Record::Receipt>& receipts) {
  std::vector<std::shared_ptr<std::vector<RankInfo>>> lists(1);
  for (const Wire::NodeList& list : record.node_lists()) {
    lists.push_back(std::make_shared<std::vector<RankInfo>>());
    for (const Wire::Node& rank : list.nodes()) {
      lists.back()->push_back({rank.id(), RankState::kConnected, Incarnation{rank.incarnation()}});
    }
  }
  for (const Wire::Receipt& wire : record.receipts()) {
    if (wire.node_list() >= lists.size()) return false;
    receipts.push_back({{wire.node(), Incarnation{wire.incarnation()}},
                        {wire.ticket(), wire.oldest()},
                        wire.number(),
                        lists[wire.node_list()]});
  }
  return true;
}

}  // namespace

std::string SerializeRecord(const Record& record) {
  auto wire = tables::ToWire<Wire>(record);
  for (const auto& [key, value] : record.written) {
    Wire::Entry& entry = *wire.add_written();
    entry.set_key(key);
    entry.set_value(*value);
  }
  WriteReceipts(record.receipts, wire);
  return wire.SerializeAsString();
}

absl::StatusOr<Record> ParseRecord(absl::string_view bytes) {
  absl::Status malformed = absl::DataLossError("a record in it is malformed");
  Wire wire;
  if (bytes.size() > std::numeric_limits<int>::max() ||
      !wire.ParseFromArray(bytes.data(), static_cast<int>(bytes.size()))) {
    return malformed;
  }
  absl::StatusOr<Record> record = tables::FromWire<Record>(wire);
  if (!record.ok() || !ReadReceipts(wire, record->receipts)) return malformed;
  for (Wire::Entry& entry : *wire.mutable_written()) {
    record->written.push_back(
        {entry.key(), std::make_shared<const std::string>(std::move(*entry.mutable_value()))});
  }
  return record;
}

}  // namespace muster::store
