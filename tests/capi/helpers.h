#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "muster.h"

#define EXPECT_FAILS(call, code, text) \
  EXPECT_EQ(call, code);               \
  EXPECT_THAT(muster_error_message(), testing::HasSubstr(text))

inline std::vector<std::string> Take(muster_list* list) {
  std::vector<std::string> items;
  std::size_t size = 0;
  while (const char* item = muster_list_item(list, items.size(), &size))
    items.emplace_back(item, size);
  EXPECT_EQ(items.size(), muster_list_count(list));
  muster_list_free(list);
  return items;
}
