#pragma once

#include <optional>
#include <string>

#include <absl/strings/string_view.h>

#include "coordinator/http/http.h"

// Who may read a page or use an action, by the rules of docs/security.md.
namespace muster {

// What a browser, curl or Prometheus shows in place of the token. It opens only the pages.
std::string PageKeyOf(absl::string_view token);

// It has the key after a "#", which a browser does not send.
std::string DashboardLink(const HostPort& address, bool tls, absl::string_view token);

// Empty if the request has that key, as "Bearer" or as the password of "Basic", and has come by a
// way on which nobody could record it. Otherwise a 401 or a 403 that says what to do.
std::optional<HttpResponse> CheckPageKey(const HttpRequest& request, absl::string_view token);

// Whether a page of another site may have made the browser send this.
bool IsCrossSite(const HttpRequest& request);

}  // namespace muster
