#pragma once

#include <functional>
#include <string>

#include "coordinator/core/quorum_service.h"
#include "coordinator/http/http.h"
#include "coordinator/server/coordinator_server.h"
#include "protocol/status/report.h"

// The routes of docs/monitoring.md, behind the checks of docs/security.md.
namespace muster {

// `lighthouse` has torchft's routes, and may be null. It has "/" too, while `is_torchft_job`.
HttpHandler CoordinatorPages(QuorumService& quorum_service, const ServerOptions& options,
                             std::function<status::Report()> report, HttpHandler lighthouse,
                             std::function<bool()> is_torchft_job);

HttpHandler StandbyPages(const ServerOptions& options, std::function<std::string()> why);

}  // namespace muster
