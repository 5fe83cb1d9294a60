#include "coordinator/http/coordinator_pages.h"

#include <optional>
#include <utility>
#include <vector>

#include <absl/strings/numbers.h>

#include "base/limits.h"
#include "base/text.h"
#include "coordinator/http/access.h"
#include "dashboard_files.h"
#include "protocol/status/json.h"
#include "protocol/status/metrics.h"

namespace muster {
namespace {

using Action = agents::OperatorRequest::Action;

constexpr const char* kMetricsType = "text/plain; version=0.0.4; charset=utf-8";

// What a coordinator has to show, or else why it has nothing.
struct Source {
  std::function<absl::Status()> readiness;
  std::function<status::Report()> report;
  std::function<absl::StatusOr<std::vector<ReplicaId>>(const agents::OperatorRequest&)> operate;
  HttpHandler lighthouse;
  std::function<bool()> is_torchft_job;
};

HttpResponse Text(unsigned status, absl::string_view text) {
  return {status, Printable(text) + "\n"};
}

class Pages {
 public:
  Pages(ServerOptions options, Source source)
      : options_(std::move(options)), source_(std::move(source)) {}

  HttpResponse operator()(const HttpRequest& request) const {
    const std::string& path = request.path;
    if (path == "/healthz") return Text(200, "ok");
    if (path == "/readyz")
      return source_.readiness().ok() ? Text(200, "ok") : Text(503, "not leading");
    if (std::optional<HttpResponse> refusal = CheckTls(request)) return *std::move(refusal);
    if (path == "/drain") return Operate(request, Action::kDrain, "Draining ");
    if (path == "/restart") return Operate(request, Action::kRestart, "Restarting ");
    if (path == "/stacks") return Operate(request, Action::kStacks, "Asked ");
    const bool reads = request.method == "GET" || request.method == "HEAD";
    const bool own = path == "/status.json" || path == "/metrics" || path == "/dashboard" ||
                     path == "/dashboard.js" || path == "/dashboard.css" ||
                     (path == "/" && !(source_.lighthouse && source_.is_torchft_job()));
    if (!own)
      return source_.lighthouse ? source_.lighthouse(request) : Text(404, "There is no such page.");
    return reads ? Read(request) : Text(405, "This page does not take that method.");
  }

 private:
  std::optional<HttpResponse> CheckTls(const HttpRequest& request) const {
    if (!options_.tls) return std::nullopt;
    if (!request.tls) return Text(403, "This coordinator requires TLS: use https://.");
    const absl::Status certified = CheckClientCertificate(*options_.tls, request.certificates);
    if (certified.ok()) return std::nullopt;
    return Text(403, certified.message());
  }

  HttpResponse Read(const HttpRequest& request) const {
    const std::string& path = request.path;
    if (path == "/dashboard.js") return {200, kDashboardJs, "text/javascript; charset=utf-8"};
    if (path == "/dashboard.css") return {200, kDashboardCss, "text/css; charset=utf-8"};
    const bool page = path == "/" || path == "/dashboard";
    if (std::optional<HttpResponse> refusal = CheckPageKey(request, options_.token)) {
      // The page holds no data, and takes the key from its link or asks for it.
      const bool asks =
          page && refusal->status == 401 && request.Header("accept").starts_with("text/html");
      if (asks) return {401, kDashboardHtml, kHtmlType};
      // torchft's jobs wait for this page before they start, and cannot show a token.
      if (path == "/" && source_.lighthouse) {
        if (HttpResponse theirs = source_.lighthouse(request); theirs.status == 200) return theirs;
      }
      return *std::move(refusal);
    }
    if (page) return {200, kDashboardHtml, kHtmlType};
    const absl::Status ready = source_.readiness();
    if (path == "/metrics") {
      return {200, ready.ok() ? status::MetricsOf(source_.report()) : status::MetricsOfStandby(),
              kMetricsType};
    }
    if (!ready.ok()) return Text(503, ready.message());
    return {200, status::JsonOf(source_.report()), "application/json"};
  }

  HttpResponse Operate(const HttpRequest& request, Action action, const std::string& verb) const {
    if (request.method != "POST") return Text(405, "This page takes only POST.");
    if (IsCrossSite(request))
      return Text(403, "A request from another site cannot act on the job.");
    if (std::optional<HttpResponse> refusal = CheckPageKey(request, options_.token))
      return *std::move(refusal);
    if (const absl::Status ready = source_.readiness(); !ready.ok())
      return Text(503, ready.message());
    agents::OperatorRequest wanted = {.action = action};
    for (const auto& [name, value] : request.query) {
      int number = -1;
      const bool is_number = absl::SimpleAtoi(value, &number) && number >= 0 && number < kMaxRanks;
      if (name == "rank" && is_number) {
        wanted.ranks.push_back(ReplicaId{number});
      } else if (name == "node" && is_number) {
        wanted.nodes.push_back(number);
      } else if (name == "host" || name == "name") {
        (name == "host" ? wanted.hosts : wanted.names).push_back(value);
      } else if (name == "force" && number == 1) {
        wanted.force = true;
      } else {
        return Text(400, "Write " + request.path +
                             "?rank=R, ?node=N, ?host=NAME or ?name=NAME, perhaps with &force=1.");
      }
    }
    const absl::StatusOr<std::vector<ReplicaId>> chosen = source_.operate(wanted);
    if (chosen.ok()) return Text(200, verb + HumanRanks(*chosen) + ".");
    const absl::Status& error = chosen.status();
    if (absl::IsInvalidArgument(error)) return Text(400, error.message());
    return Text(absl::IsNotFound(error) ? 404 : 409, error.message());
  }

  ServerOptions options_;
  Source source_;
};

}  // namespace

HttpHandler CoordinatorPages(QuorumService& quorum_service, const ServerOptions& options,
                             std::function<status::Report()> report, HttpHandler lighthouse,
                             std::function<bool()> is_torchft_job) {
  return Pages(options, {[&quorum_service] { return quorum_service.health(); }, std::move(report),
                         std::bind_front(&QuorumService::Operate, &quorum_service),
                         std::move(lighthouse), std::move(is_torchft_job)});
}

HttpHandler StandbyPages(const ServerOptions& options, std::function<std::string()> why) {
  return Pages(options, {[why = std::move(why)] { return absl::UnavailableError(why()); }});
}

}  // namespace muster
