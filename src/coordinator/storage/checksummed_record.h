#pragma once

#include <string>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

// A small record as it is stored: the byte 1, a magic line, the content, and the XXH3-64 of all
// that with its most significant byte first.
namespace muster {

std::string PackRecord(absl::string_view magic, absl::string_view content);

// The content. DataLoss says what is wrong.
absl::StatusOr<absl::string_view> UnpackRecord(absl::string_view magic, absl::string_view bytes);

}  // namespace muster
