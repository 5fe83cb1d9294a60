#include "coordination/receipts.h"

#include <variant>

namespace muster::coordination {

void Receipts::Add(const Record::Receipt& receipt) {
  Book& book = books_[receipt.caller.node];
  if (book.incarnation != receipt.caller.incarnation) book = {receipt.caller.incarnation};
  book.numbers.erase(book.numbers.begin(), book.numbers.lower_bound(receipt.ticket.oldest));
  if (book.numbers.size() == kMostPerNode) book.numbers.erase(book.numbers.begin());
  book.numbers[receipt.ticket.number] = receipt.number;
}

std::optional<Reply> Receipts::Find(const Caller& caller, const Ticket& ticket,
                                    const Request& write) const {
  const auto book = books_.find(caller.node);
  if (book == books_.end() || book->second.incarnation != caller.incarnation) return std::nullopt;
  const auto receipt = book->second.numbers.find(ticket.number);
  if (receipt == book->second.numbers.end()) return std::nullopt;
  Reply reply = {.number = receipt->second};
  if (const auto* swap = std::get_if<CompareAndSet>(&write)) {
    reply.entries.push_back({swap->key, swap->desired});
  }
  return reply;
}

void Receipts::Snapshot(Record& record) const {
  for (const auto& [node, book] : books_) {
    for (const auto& [ticket, number] : book.numbers) {
      record.receipts.push_back({{node, book.incarnation}, {.number = ticket}, number});
    }
  }
}

}  // namespace muster::coordination
