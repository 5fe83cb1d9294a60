#include "coordinator/http/lighthouse_pages.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

#include "base/log.h"
#include "base/status.h"
#include "base/text.h"
#include "base/time.h"
#include "coordinator/http/access.h"
#include "net/this_host.h"

namespace muster {
namespace {

using torchft::QuorumMember;
using View = torchft::LighthouseService::View;

HttpResponse Page(absl::string_view head, absl::string_view body) {
  constexpr const char* kTemplate = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Lighthouse</title>%s
<style>
:root { color-scheme: light dark; font-family: system-ui, sans-serif; }
table { border-collapse: collapse; }
th, td { padding: .2em .8em; text-align: left; border-bottom: 1px solid #8884; }
</style>
<h1>Lighthouse</h1>
%s</html>
)";
  return {.body = absl::StrFormat(kTemplate, head, body), .type = kHtmlType};
}

std::string KillPath(const std::string& replica_id) {
  return absl::StrCat("/replica/", UrlText(replica_id), "/kill");
}

std::string QuorumTable(const torchft::Quorum& quorum) {
  if (quorum.participants.empty()) return "<h2>No quorum yet</h2>\n";
  const std::int64_t max_step = std::ranges::max(quorum.participants, {}, &QuorumMember::step).step;
  std::string html = absl::StrFormat(
      "<h2>Quorum %d</h2>\n<p>Replicas: %d. Issued %s ago.</p>\n"
      "<table><tr><th>Replica<th>Step<th>Manager<th>Store<th>Ranks<th>\n",
      quorum.quorum_id, quorum.participants.size(), HumanDuration(MonotonicNow() - quorum.created));
  for (const QuorumMember& member : quorum.participants) {
    absl::StrAppendFormat(
        &html, "<tr><td>%s<td>%d%s<td>%s<td>%s<td>%d<td><a href=\"%s\">Kill</a>\n",
        HtmlText(member.replica_id), member.step, member.step < max_step ? " <b>(behind)</b>" : "",
        HtmlText(member.address), HtmlText(member.store_address), member.world_size,
        KillPath(member.replica_id));
  }
  return html + "</table>\n";
}

std::string Status(const View& view) {
  std::string html = absl::StrCat(
      "<p>Next quorum: ", HtmlText(view.reason), ".</p>\n", QuorumTable(*view.previous),
      "<h2>Heartbeats</h2>\n<table><tr><th>Replica<th>Last heard<th>Has asked\n");
  for (const auto& [replica_id, silence, waiting] : view.alive) {
    absl::StrAppendFormat(&html, "<tr><td>%s<td>%s ago<td>%s\n", HtmlText(replica_id),
                          HumanDuration(silence), waiting ? "yes" : "no");
  }
  return html + "</table>\n";
}

absl::Status Kill(const View& view, const std::string& replica_id) {
  constexpr absl::Duration kTimeout = absl::Seconds(10);
  const std::vector<QuorumMember>& members = view.previous->participants;
  const auto member = std::ranges::find(members, replica_id, &QuorumMember::replica_id);
  if (member == members.end()) return absl::NotFoundError("failed to find replica");
  LogWarning(absl::StrCat("killing replica ", Quoted(replica_id), ", as asked over HTTP"));
  MUSTER_ASSIGN_OR_RETURN(const auto manager,
                          torchft::ManagerClient::Connect(member->address, absl::Seconds(1)));
  return manager.Kill("killed from dashboard", kTimeout);
}

// These pages have no script, so it is the browser that asks for the key.
std::optional<HttpResponse> AskForKey(const HttpRequest& request, const std::string& token) {
  std::optional<HttpResponse> refusal = CheckPageKey(request, token);
  if (refusal) refusal->scheme = "Basic";
  return refusal;
}

// Whether it has reached loopback under a name that another site may have pointed here.
bool IsRebound(const HttpRequest& request) {
  const std::string name = request.Header("host");
  absl::StatusOr<HostPort> host = HostPort::Parse(name);
  if (!host.ok()) host = HostPort::Parse(name + ":80");
  const bool is_own = host.ok() && (IsLoopbackHost(host->host) || IsOwnHostName(host->host));
  return request.peer.is_loopback() && !name.empty() && !is_own;
}

HttpResponse OnKill(const HttpRequest& request, const std::string& token, const View& view,
                    const std::string& replica_id) {
  if (request.method != "POST") {
    return Page("",
                absl::StrFormat("<form method=\"post\" action=\"%s\"><p>End the process of "
                                "%s?</p><button>Kill</button> <a href=\"/\">Cancel</a></form>\n",
                                KillPath(replica_id), HtmlText(replica_id)));
  }
  if (IsCrossSite(request)) return {403, "A request from another site cannot kill a replica.\n"};
  if (std::optional<HttpResponse> refusal = AskForKey(request, token)) return *std::move(refusal);
  const absl::Status error = Kill(view, replica_id);
  if (error.ok()) return {200, "Killed.\n"};
  return {500, absl::StrCat("Something went wrong: ", error.message(), "\n")};
}

}  // namespace

HttpHandler LighthousePages(torchft::LighthouseService& lighthouse, std::string token,
                            std::function<bool(const SocketAddress&)> may_look) {
  return [&lighthouse, token = std::move(token),
          may_look = std::move(may_look)](const HttpRequest& request) -> HttpResponse {
    if (!request.Header("authorization").empty() || !may_look(request.peer) || IsRebound(request)) {
      if (std::optional<HttpResponse> refusal = AskForKey(request, token))
        return *std::move(refusal);
    }
    const bool reads = request.method == "GET" || request.method == "HEAD";
    absl::string_view path = request.path;
    if (absl::ConsumePrefix(&path, "/replica/") && absl::ConsumeSuffix(&path, "/kill")) {
      if (reads || request.method == "POST")
        return OnKill(request, token, lighthouse.view(), std::string(path));
    } else if (request.path != "/" && request.path != "/status") {
      return {404, "There is no such page.\n"};
    }
    if (!reads) return {405, "This page does not take that method.\n"};
    const std::string status = Status(lighthouse.view());
    if (request.path == "/status") return {.body = status, .type = kHtmlType};
    return Page(R"(<meta http-equiv="refresh" content="2">)", status);
  };
}

}  // namespace muster
