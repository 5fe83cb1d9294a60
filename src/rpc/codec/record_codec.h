#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

#include "protocol/store/record.h"

// A Record as a muster.v1.JournalRecord.
namespace muster::store {

std::string SerializeRecord(const Record& record);
absl::StatusOr<Record> ParseRecord(absl::string_view bytes);  // DataLoss if it is none.

}  // namespace muster::store
