#pragma once

#include <functional>
#include <map>
#include <string>
#include <utility>

#include <absl/strings/string_view.h>

#include "base/posix.h"
#include "net/address.h"
#include "net/tls.h"

struct MHD_Daemon;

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
};

// Called on a thread for each connection, so it may block.
using HttpHandler = std::function<HttpResponse(const HttpRequest&)>;

// Speaks HTTP/1 on connections that it is handed. It ignores request bodies, and its pages may load
// only the server's own files, and run no script that is part of a page.
class HttpServer {
 public:
  static constexpr unsigned kMaxBodyBytes = 64U << 10U;
  static constexpr unsigned kMostConnections = 256;
  static constexpr unsigned kMostConnectionsOfOneAddress = 32;

  // With `tls` it speaks HTTPS alone. That must outlive it.
  explicit HttpServer(HttpHandler handler, const ServerTls* tls = nullptr)
      : handler_(std::move(handler)), tls_(tls) {}
  HttpServer(const HttpServer&) = delete;
  HttpServer& operator=(const HttpServer&) = delete;
  ~HttpServer();  // Waits for the handlers that are running.

  void Serve(UniqueFd socket, const SocketAddress& peer);  // For one thread at a time.

 private:
  HttpHandler handler_;
  const ServerTls* tls_;
  MHD_Daemon* daemon_ = nullptr;  // From the first connection on.
};

// Whether a page of another site may have made the browser send this.
bool IsCrossSite(const HttpRequest& request);

// Whether it comes from this machine, and by a name that no other site could point here.
bool IsFromThisHost(const HttpRequest& request);

// Whether it has "Authorization: Bearer TOKEN". Never for an empty token.
bool ShowsToken(const HttpRequest& request, const std::string& token);

// Text that stays text in an element or a quoted attribute, and in a part of a URL's path.
std::string HtmlText(absl::string_view text);
std::string UrlText(absl::string_view text);

}  // namespace muster
