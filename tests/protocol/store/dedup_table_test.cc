#include "protocol/store/dedup_table.h"

#include <array>

#include <gtest/gtest.h>

namespace muster::store {
namespace {

TEST(DedupTableTest, WhatIsKeptDoesNotDependOnTheOrderOfArrival) {
  const Record::Receipt early = {.request_id = {4, 1}};
  const Record::Receipt late = {.request_id = {5, 5}};
  for (const auto& order : {std::array{early, late}, std::array{late, early}}) {
    DedupTable receipts;
    for (const Record::Receipt& receipt : order) receipts.Add(receipt);
    EXPECT_FALSE(receipts.Find(early.caller, early.request_id, Set{}));
    EXPECT_TRUE(receipts.Find(late.caller, late.request_id, Set{}));
  }
}

}  // namespace
}  // namespace muster::store
