#include "cli/doctor/findings.h"

#include <algorithm>
#include <array>
#include <map>
#include <tuple>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <nlohmann/json.hpp>

#include "base/text.h"

namespace muster::doctor {
namespace {

using Json = nlohmann::ordered_json;

constexpr std::array<absl::string_view, 3> kLevels = {"ok", "warning", "problem"};
constexpr std::size_t kMostLinksShown = 32;

std::string LinkTable(std::vector<Measurement> links) {
  if (links.empty()) return "";
  std::string text;
  if (links.size() > kMostLinksShown) {
    absl::StrAppendFormat(&text, "The slowest %d of %d; --json has all.\n", kMostLinksShown,
                          links.size());
    std::ranges::sort(links, {}, &Measurement::bytes_per_second);
    links.resize(kMostLinksShown);
  }
  absl::StrAppendFormat(&text, "%9s %9s %12s %14s\n", "from rank", "to rank", "round trip",
                        "bandwidth");
  for (const Measurement& link : links) {
    absl::StrAppendFormat(&text, "%9d %9d %9.0f us %7.0f Mbit/s\n", link.from, link.to,
                          absl::ToDoubleMicroseconds(link.round_trip),
                          link.bytes_per_second * 8e-6);
  }
  return text;
}

}  // namespace

void Findings::Add(Finding finding) {
  const auto gist = [](const Finding& f) { return std::tie(f.level, f.topic, f.text, f.remedy); };
  const auto same = std::ranges::find(all, gist(finding), gist);
  if (same == all.end()) {
    all.push_back(std::move(finding));
  } else {
    same->ranks.insert(same->ranks.end(), finding.ranks.begin(), finding.ranks.end());
  }
}

void Findings::Add(const Findings& others) {
  for (const Finding& finding : others.all) Add(finding);
  links.insert(links.end(), others.links.begin(), others.links.end());
}

bool Findings::has_problem() const {
  return std::ranges::count(all, Level::kProblem, &Finding::level) > 0;
}

std::string Findings::AsText() const {
  std::multimap<Level, const Finding&> sorted;  // The worst end up where the eye is.
  for (const Finding& finding : all) sorted.emplace(finding.level, finding);
  std::string text;
  for (const auto& [level, finding] : sorted) {
    absl::StrAppendFormat(&text, "%-8s %-12s %s%s\n", kLevels[Raw(level)], Printable(finding.topic),
                          finding.ranks.empty() ? "" : HumanRanks(finding.ranks) + ": ",
                          Printable(finding.text));
    if (!finding.remedy.empty())
      absl::StrAppendFormat(&text, "%-8s %-12s %s\n", "", "remedy", Printable(finding.remedy));
  }
  const std::string table = LinkTable(links);
  return table.empty() ? text : absl::StrCat(table, "\n", text);
}

std::string Findings::AsJson() const {
  Json object = {
      {"healthy", !has_problem()}, {"findings", Json::array()}, {"links", Json::array()}};
  for (const Finding& finding : all) {
    object["findings"].push_back({{"level", std::string(kLevels[Raw(finding.level)])},
                                  {"topic", finding.topic},
                                  {"text", finding.text},
                                  {"remedy", finding.remedy},
                                  {"ranks", finding.ranks}});
  }
  for (const Measurement& link : links) {
    object["links"].push_back({{"from", link.from},
                               {"to", link.to},
                               {"round_trip_seconds", absl::ToDoubleSeconds(link.round_trip)},
                               {"bytes_per_second", link.bytes_per_second},
                               {"same_host", link.same_host}});
  }
  return object.dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace) + "\n";
}

absl::StatusOr<Findings> Findings::FromJson(const std::string& text) {
  Findings findings;
  try {
    const Json object = Json::parse(text);
    for (const Json& entry : object.at("findings")) {
      const auto level =
          std::ranges::find(kLevels, entry.at("level").get<std::string>()) - kLevels.begin();
      findings.all.push_back(
          {static_cast<Level>(std::min<std::ptrdiff_t>(level, Raw(Level::kProblem))),
           entry.at("topic"), entry.at("text"), entry.at("remedy"), entry.at("ranks")});
    }
    for (const Json& entry : object.at("links")) {
      findings.links.push_back({entry.at("from"), entry.at("to"),
                                absl::Seconds(entry.at("round_trip_seconds").get<double>()),
                                entry.at("bytes_per_second"), entry.at("same_host")});
    }
  } catch (const Json::exception& error) {
    return absl::DataLossError(absl::StrCat("a rank's findings are malformed: ", error.what()));
  }
  return findings;
}

}  // namespace muster::doctor
