#include "coordinator/http/access.h"

#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "base/text.h"
#include "net/encryption.h"
#include "net/keys.h"

namespace muster {
namespace {

std::string KeyShownBy(const HttpRequest& request) {
  const std::string header = request.Header("authorization");
  const std::pair<absl::string_view, absl::string_view> halves =
      absl::StrSplit(header, absl::MaxSplits(' ', 1));
  const absl::string_view value = Trim(halves.second);
  if (absl::EqualsIgnoreCase(halves.first, "Bearer")) return std::string(value);
  std::string login;
  if (!absl::EqualsIgnoreCase(halves.first, "Basic") || !absl::Base64Unescape(value, &login))
    return "";
  return std::string(Trim(login.substr(login.find(':') + 1)));
}

}  // namespace

// By its prefix, the dashboard knows not to send a token that is typed in its place.
std::string PageKeyOf(absl::string_view token) {
  return "page-" + DeriveHexKey(token, kPageKey).substr(0, 32);
}

std::string DashboardLink(const HostPort& address, bool tls, absl::string_view token) {
  return absl::StrCat(tls ? "https://" : "http://", address.ToString(), "/dashboard#",
                      PageKeyOf(token));
}

std::optional<HttpResponse> CheckPageKey(const HttpRequest& request, absl::string_view token) {
  if (!request.tls && !MayBePlain(request.peer)) {
    return HttpResponse{403,
                        "From another host, use https://. `muster dashboard` prints a link.\n"};
  }
  if (KeysMatch(KeyShownBy(request), PageKeyOf(token))) return std::nullopt;
  return HttpResponse{401,
                      "The page key is wrong or missing. `muster dashboard --key` prints it: send "
                      "that as \"Authorization: Bearer\", and never the token itself.\n"};
}

bool IsCrossSite(const HttpRequest& request) {
  const std::string site = request.Header("sec-fetch-site");
  const std::string origin = request.Header("origin");
  const std::string host = request.Header("host");
  // A proxy may have ended the TLS.
  const bool own = absl::EqualsIgnoreCase(origin, "https://" + host) ||
                   (!request.tls && absl::EqualsIgnoreCase(origin, "http://" + host));
  return (!site.empty() && site != "same-origin" && site != "none") || (!origin.empty() && !own);
}

}  // namespace muster
