#pragma once

#include <functional>
#include <map>
#include <string>

#include <absl/strings/string_view.h>

#include "net/address.h"

namespace muster {

struct HttpRequest {
  std::string method;
  std::string path;                            // Decoded, and without the query.
  std::map<std::string, std::string> headers;  // By their names in lower case.
  SocketAddress peer;
  std::map<std::string, std::string> query;
  bool tls = false;
  std::string certificates;  // What the client showed, as PEM. Nobody has checked them.

  std::string Header(const std::string& name) const;  // Empty if there is none.
};

inline constexpr const char* kHtmlType = "text/html; charset=utf-8";

struct HttpResponse {
  unsigned status = 200;
  std::string body;
  const char* type = "text/plain; charset=utf-8";
  const char* scheme = "Bearer";  // What a 401 asks for. "Basic" makes a browser ask its user.
};

// Called on a thread for each connection, so it may block.
using HttpHandler = std::function<HttpResponse(const HttpRequest&)>;

// Text that stays text in an element or a quoted attribute, and in a part of a URL's path.
std::string HtmlText(absl::string_view text);
std::string UrlText(absl::string_view text);

}  // namespace muster
