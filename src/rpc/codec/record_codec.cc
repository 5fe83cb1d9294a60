#include "rpc/codec/record_codec.h"

#include <limits>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "base/limits.h"
#include "muster/v1/journal.pb.h"
#include "rpc/codec/fields.h"

namespace muster::coordination {
namespace {

using session::Put;
using session::StatusFrom;
using Wire = v1::JournalRecord;

void Write(const Record::Node& node, Wire::Node& wire) {
  wire.set_id(node.info.node);
  wire.set_state(Raw(node.info.state));
  wire.set_incarnation(Raw(node.info.incarnation));
  if (!node.info.error.ok()) Put(node.info.error, *wire.mutable_error());
  wire.set_heartbeat_timeout_micros(absl::ToInt64Microseconds(node.heartbeat_timeout));
  wire.set_generation(node.generation);
  wire.set_stages_begun(node.stages_begun);
}

void Write(const Record::Series& series, Wire::Series& wire) {
  wire.set_id(series.id);
  wire.set_nodes_known(series.nodes.has_value());
  if (series.nodes) wire.mutable_nodes()->Add(series.nodes->begin(), series.nodes->end());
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

// One list of nodes is the answer to many, and is written once.
void WriteReceipts(const std::vector<Record::Receipt>& receipts, Wire& record) {
  std::map<const void*, std::uint32_t> lists;
  for (const Record::Receipt& receipt : receipts) {
    Wire::Receipt& wire = *record.add_receipts();
    wire.set_node(receipt.caller.node);
    wire.set_incarnation(Raw(receipt.caller.incarnation));
    wire.set_ticket(receipt.ticket.number);
    wire.set_oldest(receipt.ticket.oldest);
    wire.set_number(receipt.number);
    if (!receipt.nodes) continue;
    const auto [list, is_new] = lists.emplace(receipt.nodes.get(), lists.size() + 1);
    wire.set_node_list(list->second);
    if (!is_new) continue;
    Wire::NodeList& nodes = *record.add_node_lists();
    for (const NodeInfo& node : *receipt.nodes) Write({node}, *nodes.add_nodes());
  }
}

bool ReadReceipts(const Wire& record, std::vector<Record::Receipt>& receipts) {
  std::vector<std::shared_ptr<std::vector<NodeInfo>>> lists(1);
  for (const Wire::NodeList& list : record.node_lists()) {
    lists.push_back(std::make_shared<std::vector<NodeInfo>>());
    for (const Wire::Node& node : list.nodes()) {
      lists.back()->push_back({node.id(), NodeState::kConnected, Incarnation{node.incarnation()}});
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
  if (wire.nodes_known()) series.nodes.emplace(wire.nodes().begin(), wire.nodes().end());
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
    wire.mutable_job()->set_nodes(record.job->nodes);
    wire.mutable_job()->set_stages_begun(record.job->phase.begun);
    wire.mutable_job()->set_stages_finished(record.job->phase.finished);
    Put(record.job->failure, *wire.mutable_job()->mutable_failure());
  }
  for (const Incarnation incarnation : record.replaced) wire.add_replaced(Raw(incarnation));
  for (const Record::Node& node : record.nodes) Write(node, *wire.add_nodes());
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
  for (const Wire::Node& node : wire.nodes()) {
    if (node.state() < 0 || node.state() > Raw(NodeState::kFailed)) return malformed;
    record.nodes.push_back({{node.id(), static_cast<NodeState>(node.state()),
                             Incarnation{node.incarnation()}, StatusFrom(node.error())},
                            session::FromMicros(node.heartbeat_timeout_micros()),
                            node.generation(),
                            node.stages_begun()});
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

}  // namespace muster::coordination
