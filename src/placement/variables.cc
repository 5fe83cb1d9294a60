#include "placement/variables.h"

#include <arpa/inet.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_cat.h>

#include "base/limits.h"
#include "base/status.h"
#include "base/text.h"

namespace muster {

Environment Environment::OfProcess() {
  Variables variables;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const absl::string_view text = *entry;
    const std::size_t equals = text.find('=');
    if (equals == absl::string_view::npos) continue;
    variables.emplace(std::string(text.substr(0, equals)), std::string(text.substr(equals + 1)));
  }
  return Environment(std::move(variables));
}

std::optional<std::string> Environment::Get(const std::string& name) const {
  const auto found = variables_.find(name);
  if (found == variables_.end() || Trim(found->second).empty()) return std::nullopt;
  return std::string(Trim(found->second));
}

std::optional<std::string> Environment::GetExact(const std::string& name) const {
  const auto found = variables_.find(name);
  if (found == variables_.end() || found->second.empty()) return std::nullopt;
  return found->second;
}

placement::Number ReadNumber(const Environment& environment, const std::string& name) {
  const std::optional<std::string> text = environment.GetExact(name);
  if (!text) return placement::NotSet(name);
  if (const std::optional<std::int64_t> value = placement::ParseDigits(*text)) {
    return Sourced<std::int64_t>{*value, {name}};
  }
  if (placement::IsDigits(*text)) return placement::Malformed(name, *text, "is too large");
  if (placement::IsDigits(Trim(*text))) {
    return placement::Malformed(
        name, *text,
        "has white space, a carriage return or a byte-order mark beside its "
        "digits; write the digits alone");
  }
  return placement::Malformed(name, *text, "is not a number of decimal digits alone");
}

namespace placement {
namespace {

constexpr std::size_t kMaxHostBytes = 253;

bool IsName(absl::string_view text) {
  return !text.empty() && std::ranges::all_of(text, [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains(".-_", c);
  });
}

bool IsIpv6(absl::string_view text) {
  const std::size_t zone = text.find('%');
  if (zone != absl::string_view::npos && !IsName(text.substr(zone + 1))) return false;
  in6_addr address = {};
  return !absl::StrContains(text, '\0') &&
         inet_pton(AF_INET6, std::string(text.substr(0, zone)).c_str(), &address) == 1;
}

}  // namespace

absl::Status NotSet(absl::string_view name) {
  return absl::InvalidArgumentError(absl::StrCat(name, " is not set"));
}

absl::Status Malformed(absl::string_view name, absl::string_view value, absl::string_view why) {
  return absl::InvalidArgumentError(absl::StrCat(name, " is ", Quoted(value), ", which ", why));
}

absl::Status Malformed(const Sourced<std::string>& variable, absl::string_view why) {
  return Malformed(variable.variables.front(), variable.value, why);
}

bool IsDigits(absl::string_view text) {
  return !text.empty() && std::ranges::all_of(text, absl::ascii_isdigit);
}

std::optional<std::int64_t> ParseDigits(absl::string_view text) {
  std::int64_t value = 0;
  if (!IsDigits(text) || !absl::SimpleAtoi(text, &value)) return std::nullopt;
  return value;
}

std::optional<std::uint16_t> ParsePort(absl::string_view text) {
  const std::int64_t port = ParseDigits(text).value_or(0);
  if (port < 1 || port > 65535) return std::nullopt;
  return static_cast<std::uint16_t>(port);
}

std::optional<std::string> ParseHost(absl::string_view text) {
  const bool bracketed = absl::StartsWith(text, "[") && absl::EndsWith(text, "]");
  if (bracketed) text = text.substr(1, text.size() - 2);
  if (text.size() > kMaxHostBytes) return std::nullopt;
  if (IsIpv6(text) || (!bracketed && IsName(text))) return std::string(text);
  return std::nullopt;
}

Text ReadText(const Environment& environment, const std::string& name) {
  if (!environment.Has(name)) return NotSet(name);
  return Sourced<std::string>{environment.Get(name).value_or(""), {name}};
}

Hosts ReadHost(const Environment& environment, const std::string& name) {
  MUSTER_ASSIGN_OR_RETURN(const auto text, ReadText(environment, name));
  const std::optional<std::string> host = ParseHost(text.value);
  if (!host) return Malformed(text, "is neither a host name nor an IP address");
  return Sourced<std::vector<std::string>>{{*host}, text.variables};
}

Number ReadCount(const Environment& environment, const std::string& name) {
  Number count = ReadNumber(environment, name);
  if (!count.ok() || count->value <= kMaxRanks) return count;
  return Malformed(name, absl::StrCat(count->value),
                   absl::StrCat("is above the limit of ", kMaxRanks, " ranks"));
}

Number ReadCountOr(const Environment& environment, const std::string& name,
                   std::int64_t otherwise) {
  if (!environment.Has(name)) return Sourced<std::int64_t>{otherwise, {}};
  return ReadCount(environment, name);
}

Number ReadEither(const Environment& environment, const std::string& name,
                  const std::string& fallback) {
  if (environment.Has(name)) return ReadNumber(environment, name);
  if (environment.Has(fallback)) return ReadNumber(environment, fallback);
  return absl::InvalidArgumentError(absl::StrCat("neither ", name, " nor ", fallback, " is set"));
}

Number WorldSize(const Environment& environment, const ExplicitPlacement& known,
                 const std::string& name) {
  if (known.world_size) return Sourced<std::int64_t>{*known.world_size, {}};
  return ReadNumber(environment, name);
}

std::optional<std::int64_t> ReadHint(const Environment& environment, const std::string& name) {
  return ParseDigits(environment.GetExact(name).value_or(""));
}

std::vector<std::string> Joined(std::vector<std::string> first,
                                const std::vector<std::string>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Number PortBeside(const Environment& environment, const std::string& name) {
  MUSTER_ASSIGN_OR_RETURN(const auto port, ReadNumber(environment, name));
  if (const std::string text = absl::StrCat(port.value); !ParsePort(text)) {
    return Malformed(name, text, "is not a port from 1 to 65535");
  }
  return Sourced<std::int64_t>{PortFor(port.value + 1), port.variables};
}

}  // namespace placement
}  // namespace muster
