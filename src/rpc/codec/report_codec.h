#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/cord.h>

#include "protocol/status/report.h"

namespace muster::v1 {
class Report_Training;  // NOLINT(readability-identifier-naming): protobuf's name.
}

// What muster.v1.Coordination's Probe and Status answer. Of the totals, only the failures travel.
namespace muster::session {

absl::Cord Encode(const status::Report& report);
absl::StatusOr<status::Report> DecodeReport(const std::string& bytes);

void PutJob(const JobStatus& job, v1::Report_Training& wire);
JobStatus JobFrom(const v1::Report_Training& wire);

}  // namespace muster::session
