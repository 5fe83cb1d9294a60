#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "protocol/status/report.h"

// What muster.v1.Coordination's Probe and Status answer. Of the totals, only the failures travel.
namespace muster::session {

absl::Cord Encode(const status::Report& report);
absl::StatusOr<status::Report> DecodeReport(const std::string& bytes);

}  // namespace muster::session
