#include "coordinator/http/http.h"

#include <microhttpd.h>
#include <netinet/in.h>

#include <cstdint>
#include <span>
#include <vector>

#include <absl/strings/ascii.h>
#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_replace.h>
#include <gnutls/gnutls.h>

#include "base/log.h"
#include "base/text.h"
#include "net/this_host.h"
#include "rpc/grpc/grpc_support.h"

namespace muster {
namespace {

constexpr unsigned kIdleSeconds = 10;
constexpr const char* kTlsVersions = "NORMAL:-VERS-TLS1.0:-VERS-TLS1.1";

void ReadTls(MHD_Connection* connection, HttpRequest& request) {
  const MHD_ConnectionInfo* info =
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_GNUTLS_SESSION);
  request.tls = info != nullptr && info->tls_session != nullptr;
  if (!request.tls) return;
  unsigned count = 0;
  const gnutls_datum_t* chain =
      gnutls_certificate_get_peers(static_cast<gnutls_session_t>(info->tls_session), &count);
  for (const gnutls_datum_t& link : std::span(chain, chain != nullptr ? count : 0)) {
    request.certificates += PemOfCertificate({reinterpret_cast<const char*>(link.data), link.size});
  }
}

HttpRequest Read(MHD_Connection* connection, const char* method, const char* path) {
  const sockaddr* peer =
      MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CLIENT_ADDRESS)->client_addr;
  const socklen_t size = peer->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  HttpRequest request = {.method = method, .path = path, .peer = {peer, size}};
  const auto add = [](void* context, MHD_ValueKind /*kind*/, const char* name, const char* value) {
    auto& fields = *static_cast<std::map<std::string, std::string>*>(context);
    fields[absl::AsciiStrToLower(name)] = value != nullptr ? value : "";
    return MHD_YES;
  };
  MHD_get_connection_values(connection, MHD_HEADER_KIND, add, &request.headers);
  MHD_get_connection_values(connection, MHD_GET_ARGUMENT_KIND, add, &request.query);
  ReadTls(connection, request);
  return request;
}

MHD_Result Write(MHD_Connection* connection, HttpResponse response) {
  MHD_Response* reply = MHD_create_response_from_buffer(response.body.size(), response.body.data(),
                                                        MHD_RESPMEM_MUST_COPY);
  if (reply == nullptr) return MHD_NO;
  MHD_add_response_header(reply, "Content-Type", response.type);
  if (response.status == 401) MHD_add_response_header(reply, "WWW-Authenticate", "Bearer");
  MHD_add_response_header(
      reply, "Content-Security-Policy",
      "default-src 'none'; script-src 'self'; connect-src 'self'; img-src data:; style-src 'self' "
      "'unsafe-inline'; form-action 'self'; frame-ancestors 'none'");
  MHD_add_response_header(reply, "X-Content-Type-Options", "nosniff");
  MHD_add_response_header(reply, "Cache-Control", "no-store");
  const MHD_Result result = MHD_queue_response(connection, response.status, reply);
  MHD_destroy_response(reply);
  return result;
}

bool AnnouncesLongBody(MHD_Connection* connection) {
  const char* text = MHD_lookup_connection_value(connection, MHD_HEADER_KIND, "Content-Length");
  std::uint64_t length = 0;
  return text != nullptr && absl::SimpleAtoi(text, &length) && length > HttpServer::kMaxBodyBytes;
}

// Called for the headers, for each piece of the body, and once more at the end. The connection's
// own thread calls it.
MHD_Result OnRequest(void* handler, MHD_Connection* connection, const char* path,
                     const char* method, const char* /*version*/, const char* /*body*/,
                     size_t* piece_bytes, void** seen) {
  thread_local std::size_t body_bytes = 0;
  if (std::exchange(*seen, connection) == nullptr) {
    body_bytes = 0;
    if (!AnnouncesLongBody(connection)) return MHD_YES;
    return Write(connection, {413, absl::StrFormat("the body is over the limit of %s\n",
                                                   HumanBytes(HttpServer::kMaxBodyBytes))});
  }
  if (*piece_bytes != 0) {
    // No answer can be given in the middle of a body that comes in chunks, so it is cut off.
    body_bytes += std::exchange(*piece_bytes, 0);
    return body_bytes <= HttpServer::kMaxBodyBytes ? MHD_YES : MHD_NO;
  }
  return Write(connection, (*static_cast<HttpHandler*>(handler))(Read(connection, method, path)));
}

}  // namespace

std::string HttpRequest::Header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : "";
}

HttpServer::~HttpServer() {
  if (daemon_ != nullptr) MHD_stop_daemon(daemon_);
}

void HttpServer::Serve(UniqueFd socket, const SocketAddress& peer) {
  if (daemon_ == nullptr) {
    constexpr unsigned kFlags = MHD_USE_NO_LISTEN_SOCKET | MHD_USE_ITC | MHD_USE_POLL |
                                MHD_USE_INTERNAL_POLLING_THREAD | MHD_USE_THREAD_PER_CONNECTION;
    const auto text = [](MHD_OPTION option, const std::string& pem) {
      return MHD_OptionItem{option, 0, const_cast<char*>(pem.c_str())};
    };
    std::vector<MHD_OptionItem> options = {
        {MHD_OPTION_CONNECTION_LIMIT, kMostConnections},
        {MHD_OPTION_PER_IP_CONNECTION_LIMIT, kMostConnectionsOfOneAddress},
        {MHD_OPTION_CONNECTION_TIMEOUT, kIdleSeconds}};
    if (tls_ != nullptr) {
      options.push_back(text(MHD_OPTION_HTTPS_MEM_CERT, tls_->identity.chain));
      options.push_back(text(MHD_OPTION_HTTPS_MEM_KEY, tls_->identity.key));
      options.push_back({MHD_OPTION_HTTPS_PRIORITIES, 0, const_cast<char*>(kTlsVersions)});
      // This only has it ask for a certificate.
      const std::string& authority = tls_->client_authority;
      if (!authority.empty()) options.push_back(text(MHD_OPTION_HTTPS_MEM_TRUST, authority));
    }
    options.push_back({MHD_OPTION_END});
    daemon_ = MHD_start_daemon(kFlags | (tls_ != nullptr ? unsigned{MHD_USE_TLS} : 0U), 0, nullptr,
                               nullptr, OnRequest, &handler_, MHD_OPTION_ARRAY, options.data(),
                               MHD_OPTION_END);
  }
  // It closes the socket itself if it fails.
  if (daemon_ == nullptr ||
      MHD_add_connection(daemon_, socket.Release(), peer.get(), peer.size()) != MHD_YES) {
    LogDebug("dropped an HTTP connection from " + peer.host_port().host);
  }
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

bool IsFromThisHost(const HttpRequest& request) {
  const std::string name = request.Header("host");
  absl::StatusOr<HostPort> host = HostPort::Parse(name);
  if (!host.ok()) host = HostPort::Parse(name + ":80");
  const bool is_own = host.ok() && (IsLoopbackHost(host->host) ||
                                    absl::EqualsIgnoreCase(host->host, OwnHostName()));
  return request.peer.is_loopback() && (name.empty() || is_own);
}

bool ShowsToken(const HttpRequest& request, const std::string& token) {
  constexpr absl::string_view kScheme = "Bearer ";
  const std::string shown = request.Header("authorization");
  if (token.empty() || !absl::StartsWithIgnoreCase(shown, kScheme)) return false;
  return CredentialsMatch(CredentialFor(std::string(Trim(shown.substr(kScheme.size())))),
                          CredentialFor(token));
}

std::string HtmlText(absl::string_view text) {
  return absl::StrReplaceAll(
      Printable(text),
      {{"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"\"", "&quot;"}, {"'", "&#39;"}});
}

std::string UrlText(absl::string_view text) {
  std::string encoded;
  for (const char byte : text) {
    if (absl::ascii_isalnum(byte) || byte == '-' || byte == '_') {
      encoded += byte;
    } else {
      absl::StrAppendFormat(&encoded, "%%%02X", static_cast<unsigned char>(byte));
    }
  }
  return encoded;
}

}  // namespace muster
