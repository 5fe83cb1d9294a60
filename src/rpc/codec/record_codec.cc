#include "rpc/codec/record_codec.h"

#include <limits>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/limits.h"
#include "muster/v1/journal.pb.h"
#include "rpc/codec/fields.h"

namespace muster::store {
namespace {

using session::Put;
using session::StatusFrom;
using Wire = v1::JournalRecord;

void Write(const Record::Rank& rank, Wire::Node& wire) {
  wire.set_id(rank.info.rank);
  wire.set_state(Raw(rank.info.state));
  wire.set_incarnation(Raw(rank.info.incarnation));
  if (!rank.info.error.ok()) Put(rank.info.error, *wire.mutable_error());
  wire.set_heartbeat_timeout_micros(absl::ToInt64Microseconds(rank.heartbeat_timeout));
  wire.set_generation(rank.generation);
  wire.set_stages_begun(rank.stages_begun);
}

void Write(const Record::Series& series, Wire::Series& wire) {
  wire.set_id(series.id);
  wire.set_nodes_known(series.ranks.has_value());
  if (series.ranks) wire.mutable_nodes()->Add(series.ranks->begin(), series.ranks->end());
  wire.set_counter(series.counter);
  if (!series.result.ok()) Put(series.result, *wire.mutable_result());
  for (const auto& [round, error] : series.failures) {
    Wire::Series::Failure& failure = *wire.add_failures();
    failure.set_round(round);
    Put(error, *failure.mutable_error());
  }
  wire.set_known_from(series.known_from);
  wire.set_generation(series.generation);
  wire.set_stages_finished(series.stages_finished);
}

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
    Wire::NodeList& ranks = *record.add_node_lists();
    for (const RankInfo& rank : *receipt.ranks) Write({rank}, *ranks.add_nodes());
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

Record::Series Read(const Wire::Series& wire) {
  Record::Series series = {.id = wire.id(),
                           .counter = wire.counter(),
                           .result = StatusFrom(wire.result()),
                           .known_from = wire.known_from(),
                           .generation = wire.generation(),
                           .stages_finished = wire.stages_finished()};
  if (wire.nodes_known()) series.ranks.emplace(wire.nodes().begin(), wire.nodes().end());
  for (const auto& failure : wire.failures()) {
    series.failures[failure.round()] = StatusFrom(failure.error());
  }
  return series;
}

}  // namespace

std::string SerializeRecord(const Record& record) {
  Wire wire;
  wire.set_identity(record.identity);
  wire.set_afresh(record.afresh);
  if (record.job) {
    wire.mutable_job()->set_nodes(record.job->ranks);
    wire.mutable_job()->set_stages_begun(record.job->phase.begun);
    wire.mutable_job()->set_stages_finished(record.job->phase.finished);
    Put(record.job->failure, *wire.mutable_job()->mutable_failure());
  }
  for (const Incarnation incarnation : record.replaced) wire.add_replaced(Raw(incarnation));
  for (const Record::Rank& rank : record.ranks) Write(rank, *wire.add_nodes());
  for (const Record::Series& series : record.barriers) Write(series, *wire.add_barriers());
  if (record.erased) {
    wire.mutable_erased()->set_key(record.erased->key);
    wire.mutable_erased()->set_has_root(record.erased->has_root);
  }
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
      !wire.ParseFromArray(bytes.data(), static_cast<int>(bytes.size())) ||
      wire.job().nodes() < 0 || wire.job().nodes() > kMaxRanks) {
    return malformed;
  }
  Record record = {.identity = wire.identity(), .afresh = wire.afresh()};
  if (wire.has_job()) {
    record.job = {wire.job().nodes(),
                  StatusFrom(wire.job().failure()),
                  {wire.job().stages_begun(), wire.job().stages_finished()}};
  }
  for (const std::uint64_t incarnation : wire.replaced()) {
    record.replaced.push_back(Incarnation{incarnation});
  }
  for (const Wire::Node& rank : wire.nodes()) {
    if (rank.state() < 0 || rank.state() > Raw(RankState::kFailed)) return malformed;
    record.ranks.push_back({{rank.id(), static_cast<RankState>(rank.state()),
                             Incarnation{rank.incarnation()}, StatusFrom(rank.error())},
                            session::FromMicros(rank.heartbeat_timeout_micros()),
                            rank.generation(),
                            rank.stages_begun()});
  }
  for (const Wire::Series& series : wire.barriers()) record.barriers.push_back(Read(series));
  if (wire.has_erased()) record.erased = {wire.erased().key(), wire.erased().has_root()};
  for (Wire::Entry& entry : *wire.mutable_written()) {
    record.written.push_back(
        {entry.key(), std::make_shared<const std::string>(std::move(*entry.mutable_value()))});
  }
  if (!ReadReceipts(wire, record.receipts)) return malformed;
  return record;
}

}  // namespace muster::store
