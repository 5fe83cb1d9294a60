#include "protocol/store/dedup_table.h"

#include <array>

#include <gtest/gtest.h>

namespace muster::coordination {
namespace {

TEST(ReceiptsTest, WhatIsKeptDoesNotDependOnTheOrderOfArrival) {
  const Record::Receipt early = {.ticket = {4, 1}};
  const Record::Receipt late = {.ticket = {5, 5}};
  for (const auto& order : {std::array{early, late}, std::array{late, early}}) {
    Receipts receipts;
    for (const Record::Receipt& receipt : order) receipts.Add(receipt);
    EXPECT_FALSE(receipts.Find(early.caller, early.ticket, Set{}));
    EXPECT_TRUE(receipts.Find(late.caller, late.ticket, Set{}));
  }
}

}  // namespace
}  // namespace muster::coordination
