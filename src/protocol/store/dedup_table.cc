#include "protocol/store/dedup_table.h"

#include <algorithm>
#include <variant>

namespace muster::store {

void DedupTable::Add(const Record::Receipt& receipt) {
  RankEntries& entries = by_rank_[receipt.caller.rank];
  if (entries.incarnation != receipt.caller.incarnation) entries = {receipt.caller.incarnation};
  entries.oldest = std::max(entries.oldest, receipt.request_id.oldest);
  entries.receipts.erase(entries.receipts.begin(), entries.receipts.lower_bound(entries.oldest));
  if (receipt.request_id.number < entries.oldest) return;
  if (entries.receipts.size() == kMostPerRank) entries.receipts.erase(entries.receipts.begin());
  entries.receipts[receipt.request_id.number] = receipt;
}

std::optional<Reply> DedupTable::Find(const Caller& caller, const RequestId& request_id,
                                      const Request& write) const {
  const auto entries = by_rank_.find(caller.rank);
  if (entries == by_rank_.end() || entries->second.incarnation != caller.incarnation)
    return std::nullopt;
  const auto receipt = entries->second.receipts.find(request_id.number);
  if (receipt == entries->second.receipts.end()) return std::nullopt;
  Reply reply = {.number = receipt->second.number, .ranks = receipt->second.ranks};
  if (const auto* swap = std::get_if<CompareAndSet>(&write)) {
    reply.entries.push_back({swap->key, swap->desired});
  }
  return reply;
}

void DedupTable::Snapshot(Record& record) const {
  for (const auto& [rank, entries] : by_rank_) {
    for (const auto& [request_id, receipt] : entries.receipts) record.receipts.push_back(receipt);
  }
}

}  // namespace muster::store
