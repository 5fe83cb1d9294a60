#pragma once

#include <filesystem>

#include <absl/status/statusor.h>
#include <absl/strings/string_view.h>

namespace muster {

// A path that a person gave, made absolute, with "~" and "~user" expanded as a shell would. It need
// not exist. InvalidArgument: it is empty, is a URL, has a control character, or names no user.
absl::StatusOr<std::filesystem::path> ParseLocalPath(absl::string_view text);

// The same, but a URL such as "s3://bucket/run" is taken too, and loses any slash at its end.
absl::StatusOr<std::filesystem::path> ParsePathOrUrl(absl::string_view text);
bool IsUrl(const std::filesystem::path& path);

}  // namespace muster
