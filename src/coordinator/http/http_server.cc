#include "coordinator/http/http_server.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <span>
#include <system_error>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_split.h>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>

#include "base/log.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "net/connection.h"

namespace muster {
namespace {

namespace http = boost::beast::http;
using Parser = http::request_parser<http::string_body>;
using Halves = std::pair<absl::string_view, absl::string_view>;

// For a whole request, and for each part of an answer.
constexpr absl::Duration kTimeout = absl::Seconds(10);

std::string Unescape(absl::string_view text, bool in_query) {
  std::string plain;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const absl::string_view digits = text.substr(i + 1, 2);
    if (text[i] == '%' && std::ranges::count_if(digits, absl::ascii_isxdigit) == 2) {
      plain += absl::HexStringToBytes(digits);
      i += 2;
    } else {
      plain += in_query && text[i] == '+' ? ' ' : text[i];
    }
  }
  return plain;
}

HttpRequest RequestOf(const Parser::value_type& message, const SocketAddress& peer) {
  const std::string target(message.target());
  const Halves halves = absl::StrSplit(target, absl::MaxSplits('?', 1));
  HttpRequest request = {.method = std::string(message.method_string()),
                         .path = Unescape(halves.first, /*in_query=*/false),
                         .peer = peer};
  for (const auto& field : message) {
    request.headers[absl::AsciiStrToLower(std::string(field.name_string()))] =
        std::string(field.value());
  }
  for (const absl::string_view part : absl::StrSplit(halves.second, '&', absl::SkipEmpty())) {
    const Halves pair = absl::StrSplit(part, absl::MaxSplits('=', 1));
    request.query[absl::AsciiStrToLower(Unescape(pair.first, /*in_query=*/true))] =
        Unescape(pair.second, /*in_query=*/true);
  }
  return request;
}

std::string HeadOf(const HttpResponse& response, bool keep_alive) {
  return absl::StrFormat(
      "HTTP/1.1 %d %s\r\nContent-Type: %s\r\nContent-Length: %d\r\nConnection: %s\r\n%s"
      "Content-Security-Policy: default-src 'none'; script-src 'self'; connect-src 'self'; img-src "
      "data:; style-src 'self' 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'\r\n"
      "X-Content-Type-Options: nosniff\r\nCache-Control: no-store\r\n\r\n",
      response.status, std::string(http::obsolete_reason(http::int_to_status(response.status))),
      response.type, response.body.size(), keep_alive ? "keep-alive" : "close",
      response.status == 401
          ? absl::StrFormat("WWW-Authenticate: %s realm=\"Muster\"\r\n", response.scheme)
          : "");
}

HttpResponse RefusalOf(const boost::system::error_code& error) {
  const auto over = [](const char* what, unsigned limit) {
    return absl::StrFormat("the %s is over the limit of %s\n", what, HumanBytes(limit));
  };
  if (error == http::error::body_limit) return {413, over("body", HttpServer::kMaxBodyBytes)};
  if (error == http::error::header_limit) return {431, over("header", HttpServer::kMaxHeaderBytes)};
  return {400, "the request is malformed: " + error.message() + "\n"};
}

// One client's requests, in turn.
class Conversation {
 public:
  Conversation(Connection& connection, const SocketAddress& peer, const HttpHandler& handler)
      : connection_(connection), peer_(peer), handler_(handler) {}

  void Run() {
    if (connection_.ssl() != nullptr && !Handshake()) return;
    while (AnswerOne()) deadline_ = MonotonicNow() + kTimeout;
    // Closing with bytes unread would reset the connection, and might lose the answer.
    connection_.StopSending();
    deadline_ = std::min(deadline_, MonotonicNow() + absl::Seconds(1));
    while (ReadMore()) unparsed_.clear();
  }

 private:
  bool Await(std::int16_t events) const {
    pollfd entry = connection_.Watch(events);
    return MonotonicNow() < deadline_ && WaitReadyUninterruptibly({&entry, 1}, deadline_);
  }

  bool Handshake() {
    std::optional<bool> done = connection_.Handshake();
    while (done == false && Await(POLLIN)) done = connection_.Handshake();
    return done == true;
  }

  bool ReadMore() {
    std::array<char, 16384> piece = {};
    const Connection::Moved moved =
        Await(POLLIN) ? connection_.Receive(std::as_writable_bytes(std::span(piece)))
                      : std::nullopt;
    unparsed_.append(piece.data(), moved.value_or(0));
    return moved.has_value();
  }

  bool Write(const std::string& text) {
    for (auto rest = std::as_bytes(std::span(text)); !rest.empty();) {
      deadline_ = MonotonicNow() + kTimeout;
      const Connection::Moved moved = connection_.Send(rest);
      if (!moved || (*moved == 0 && !Await(POLLOUT))) return false;
      rest = rest.subspan(*moved);
    }
    return true;
  }

  // Returns whether another request may follow.
  bool AnswerOne() {
    Parser parser;
    parser.header_limit(HttpServer::kMaxHeaderBytes);
    parser.body_limit(HttpServer::kMaxBodyBytes);
    boost::system::error_code error = http::error::need_more;
    while (!parser.is_done()) {
      if ((unparsed_.empty() || error) && !ReadMore()) return false;
      if (unparsed_.empty()) continue;
      error = {};
      unparsed_.erase(0, parser.put(boost::asio::buffer(unparsed_), error));
      // The parser puts no limit on the line that begins a chunk.
      if (unparsed_.size() > 2 * std::size_t{HttpServer::kMaxBodyBytes})
        error = http::error::body_limit;
      if (error && error != http::error::need_more) {
        const HttpResponse refusal = RefusalOf(error);
        Write(HeadOf(refusal, /*keep_alive=*/false) + refusal.body);
        return false;
      }
    }
    HttpRequest request = RequestOf(parser.get(), peer_);
    request.tls = connection_.ssl() != nullptr;
    if (request.tls) request.certificates = TlsServer::ChainShownTo(connection_.ssl());
    const HttpResponse response = handler_(request);
    const std::string head = HeadOf(response, parser.keep_alive());
    return Write(request.method == "HEAD" ? head : head + response.body) && parser.keep_alive();
  }

  Connection& connection_;
  const SocketAddress& peer_;
  const HttpHandler& handler_;
  absl::Time deadline_ = MonotonicNow() + kTimeout;
  std::string unparsed_;
};

}  // namespace

HttpServer::~HttpServer() {
  {
    const std::lock_guard lock(mutex_);
    for (const Client& client : clients_) shutdown(client.socket, SHUT_RDWR);
  }
  clients_.clear();
}

void HttpServer::Serve(UniqueFd socket, const SocketAddress& peer, const ServerTls* tls) {
  const std::string host = peer.host_port().host;
  const std::lock_guard lock(mutex_);
  clients_.remove_if([](const Client& client) { return client.socket < 0; });
  if (clients_.size() >= kMostConnections ||
      std::ranges::count(clients_, host, &Client::host) >= kMostConnectionsOfOneAddress) {
    return LogDebug("dropped an HTTP connection from " + host);
  }
  Connection connection(std::move(socket));
  if (tls != nullptr) connection.StartTls((tls_ ? *tls_ : tls_.emplace(*tls)).Accept());
  Client& client = clients_.emplace_back(Client{.host = host, .socket = connection.fd()});
  try {
    client.thread = std::jthread([this, &client, peer, own = std::move(connection)]() mutable {
      Conversation(own, peer, handler_).Run();
      const std::lock_guard closing(mutex_);
      client.socket = -1;
      own = {};
    });
  } catch (const std::system_error& /*error*/) {
    clients_.pop_back();
    LogDebug("has no thread for an HTTP connection from " + host);
  }
}

}  // namespace muster
