#include "protocol/store/dedup_table.h"

#include <algorithm>
#include <variant>

namespace muster::coordination {

void Receipts::Add(const Record::Receipt& receipt) {
  Book& book = books_[receipt.caller.node];
  if (book.incarnation != receipt.caller.incarnation) book = {receipt.caller.incarnation};
  book.oldest = std::max(book.oldest, receipt.ticket.oldest);
  book.receipts.erase(book.receipts.begin(), book.receipts.lower_bound(book.oldest));
  if (receipt.ticket.number < book.oldest) return;
  if (book.receipts.size() == kMostPerNode) book.receipts.erase(book.receipts.begin());
  book.receipts[receipt.ticket.number] = receipt;
}

std::optional<Reply> Receipts::Find(const Caller& caller, const Ticket& ticket,
                                    const Request& write) const {
  const auto book = books_.find(caller.node);
  if (book == books_.end() || book->second.incarnation != caller.incarnation) return std::nullopt;
  const auto receipt = book->second.receipts.find(ticket.number);
  if (receipt == book->second.receipts.end()) return std::nullopt;
  Reply reply = {.number = receipt->second.number, .nodes = receipt->second.nodes};
  if (const auto* swap = std::get_if<CompareAndSet>(&write)) {
    reply.entries.push_back({swap->key, swap->desired});
  }
  return reply;
}

void Receipts::Snapshot(Record& record) const {
  for (const auto& [node, book] : books_) {
    for (const auto& [ticket, receipt] : book.receipts) record.receipts.push_back(receipt);
  }
}

}  // namespace muster::coordination
