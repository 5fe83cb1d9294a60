#pragma once

#include <functional>
#include <string>

#include "coordinator/compat/torchft/lighthouse_service.h"
#include "coordinator/http/http.h"

namespace muster {

// torchft's routes: GET /, GET /status and POST /replica/ID/kill. This host and the holders of
// `token` may use them all; those whom `may_look` admits, or all if it is null, the first two.
HttpHandler LighthousePages(torchft::LighthouseService& lighthouse, std::string token,
                            std::function<bool(const SocketAddress&)> may_look);

}  // namespace muster
