#pragma once

#include <functional>
#include <string>

#include "coordinator/compat/torchft/lighthouse_service.h"
#include "coordinator/http/http.h"

namespace muster {

// torchft's routes: GET /, GET /status and POST /replica/ID/kill. The holders of the page key of
// `token` may use them all, and those whom `may_look` admits the first two.
HttpHandler LighthousePages(torchft::LighthouseService& lighthouse, std::string token,
                            std::function<bool(const SocketAddress&)> may_look);

}  // namespace muster
