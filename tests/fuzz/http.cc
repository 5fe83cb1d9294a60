// The coordinator's port as a stranger finds it: the sorting of its first bytes, and the pages.
#include "coordinator/http/http.h"

#include <sys/socket.h>

#include <array>
#include <atomic>
#include <future>

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/match.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_split.h>

#include "base/text.h"
#include "coordinator/http/access.h"
#include "coordinator/http/coordinator_pages.h"
#include "coordinator/http/http_server.h"
#include "coordinator/http/lighthouse_pages.h"
#include "coordinator/server/protocol_mux.h"
#include "fuzz/target.h"
#include "net/socket.h"

namespace muster::fuzz {
namespace {

// kFields spares the server and its threads: the first piece is "METHOD PATH", and each later
// one is a header, or a part of the query if its kind is odd. The other kinds are a connection's
// bytes.
enum Kind : std::uint8_t { kFields, kStream, kFirstBytes };
enum Option : std::uint8_t { kRemote = 1, kAllowed = 2, kTorchftJob = 4, kStandby = 8, kTls = 16 };

constexpr const char* kToken = "0pen-sesame";
constexpr const char* kMarkup = "<b id=\"x\">";
constexpr const char* kPrivate = "pr1vate";  // In every replica's name, after the markup.

// A Lighthouse that has issued a quorum. Its member has no address, so a kill dials nothing.
torchft::LighthouseService& Lighthouse() {
  static const auto service =
      std::make_shared<torchft::LighthouseService>(torchft::LighthouseRules(), nullptr);
  [[maybe_unused]] static const Port* const port = [] {
    UniqueFd listener = ListenTcp({.host = "127.0.0.1"}).value();
    const std::string address = LocalAddress(listener.get())->host_port().ToString();
    auto opened = Port::Open(std::move(listener), {.max_message_bytes = 1024}, {{service}}).value();
    RequireOk(torchft::LighthouseClient::Connect(address, absl::Minutes(1))
                  ->RequestQuorum({absl::StrCat(kMarkup, kPrivate)}, absl::Minutes(1))
                  .status());
    return opened.release();
  }();
  return *service;
}

// A job of two replicas, and its pages. Each answer is held against docs/security.md.
class Site final : QuorumService::Connection {
 public:
  explicit Site(int option) : option_(option) {
    for (const int rank : {0, 1}) {
      quorum_service_->Receive(quorum_service_->Attach(*this),
                               RegisterRequest{.replica = ReplicaId{rank},
                                               .incarnation = Incarnation{1U + rank},
                                               .world_size = 2,
                                               .name = absl::StrCat(kMarkup, kPrivate),
                                               .host = "node1"});
    }
    const ServerOptions options = {.token = kToken};
    const auto anyone = [this](const SocketAddress& /*peer*/) { return Has(kAllowed); };
    pages_ = Has(kStandby)
                 ? StandbyPages(options, [] { return "another leads"; })
                 : CoordinatorPages(
                       *quorum_service_, options, [this] { return quorum_service_->report(); },
                       LighthousePages(Lighthouse(), options.token, anyone),
                       [this] { return Has(kTorchftJob); });
  }

  bool Has(Option bit) const { return (option_ & bit) != 0; }
  bool served() const { return served_; }

  // Only what the server is told of the peer: nothing is sent there.
  SocketAddress peer() const {
    return Resolve({Has(kRemote) ? "192.0.2.1" : "127.0.0.1", 1})->front();
  }

  HttpResponse Answer(const HttpRequest& request) {
    HttpResponse response = pages_(request);
    const std::string shown = request.Header("authorization");
    std::string login;
    absl::Base64Unescape(Trim(shown.substr(shown.find(' ') + 1)), &login);
    const bool shows_key =
        absl::StrContains(shown + login, PageKeyOf(kToken)) && (request.tls || !Has(kRemote));
    const std::string origin = absl::AsciiStrToLower(request.Header("origin"));
    const bool own_site =
        origin.empty() || origin.ends_with("://" + absl::AsciiStrToLower(request.Header("host")));
    const bool may_change =
        request.method == "POST" && own_site && request.Header("sec-fetch-site") != "cross-site";
    if (drained_.exchange(false)) Require(may_change && shows_key, "a stranger drained");
    if (response.status == 500) Require(may_change && shows_key, "a stranger killed");
    // torchft's page is the only one that is HTML and has data.
    if (!shows_key && !(Has(kAllowed) && response.type == absl::string_view(kHtmlType))) {
      Require(!absl::StrContains(response.body, kPrivate), "a stranger saw the job");
    }
    const absl::string_view type = response.type;
    Require(type != kHtmlType || !absl::StrContains(response.body, kMarkup), "a page has markup");
    Require(type != "application/json" || IsJson(response.body), response.body);
    served_ = response.status == 200;
    return response;
  }

 private:
  void Send(const CoordinatorMessage& message) override {
    if (std::holds_alternative<DrainNotice>(message)) drained_ = true;
  }
  void Close() override {}

  const int option_;
  std::atomic<bool> drained_ = false;
  std::atomic<bool> served_ = false;
  const std::unique_ptr<QuorumService> quorum_service_ =
      QuorumService::Start({.quorum = {.heartbeat_timeout = absl::Hours(1)}}).value();
  HttpHandler pages_;
};

bool Fields(const Input& input) {
  using Halves = std::pair<std::string, std::string>;
  Site site(input[0].option);
  const Halves line = absl::StrSplit(input[0].body, absl::MaxSplits(' ', 1));
  HttpRequest request = {
      .method = line.first, .path = line.second, .peer = site.peer(), .tls = site.Has(kTls)};
  for (const Piece& piece : std::span(input).subspan(1)) {
    (piece.kind % 2 == 0 ? request.headers : request.query)
        .insert(Halves(absl::StrSplit(piece.body, absl::MaxSplits('=', 1))));
  }
  site.Answer(request);
  return site.served();
}

bool Stream(const Input& input) {
  Site site(input[0].option);
  SocketPair sockets;
  Send(sockets.far.get(), input[0].body);
  HttpServer server(std::bind_front(&Site::Answer, &site));
  shutdown(sockets.far.get(), SHUT_WR);
  server.Serve(std::move(sockets.near), site.peer());
  const std::string answer = Receive(sockets.far.get(), SIZE_MAX);
  Require(answer.empty() || answer.starts_with("HTTP/1."), answer);
  return site.served();
}

bool FirstBytes(const Input& input) {
  static const UniqueFd listener = ListenTcp({.host = "127.0.0.1"}).value();
  const std::string& bytes = input[0].body;
  const UniqueFd socket = StartConnect(LocalAddress(listener.get()).value()).value();
  CloseAbruptly(socket.get());
  Require(WriteAll(socket.get(), bytes) == 0, "the port took no connection");
  shutdown(socket.get(), SHUT_WR);

  std::promise<ProtocolMux::Protocol> sorted;
  const auto serve = [&](UniqueFd fd, const SocketAddress& /*peer*/,
                         ProtocolMux::Protocol protocol) {
    Require(Receive(fd.get(), SIZE_MAX) == bytes, "the mux took some of the bytes");
    CloseAbruptly(fd.get());
    sorted.set_value(protocol);
  };
  const ProtocolMux mux(
      UniqueFd(dup(listener.get())), ProtocolMux::Waits::Create().value(),
      {true, true, true, [](int /*socket*/, const SocketAddress& /*peer*/) { return true; },
       serve});
  const ProtocolMux::Protocol protocol = sorted.get_future().get();
  Require(!protocol.tls || bytes.starts_with('\x16'), "plain text passed for TLS");
  for (const std::string& offered : OfferedProtocols(bytes)) {
    Require(absl::StrContains(bytes, offered), "a protocol comes from outside the hello");
  }
  return protocol.tls && protocol.kind != ProtocolMux::Kind::kHttp;
}

bool Run(const Input& input) {
  constexpr std::array kParsers = {Fields, Stream, FirstBytes};
  return kParsers[input[0].kind % kParsers.size()](input);
}

std::string Counted(std::size_t width, const std::string& content) {
  const std::string length = LittleEndian(content.size(), width);
  return std::string(length.rbegin(), length.rend()) + content;
}

std::vector<Input> Seeds() {
  const std::string alpn = LittleEndian(16 << 8, 2) + Counted(2, Counted(2, Counted(1, "h2")));
  const std::string hello = "\3\3" + std::string(32, 'r') + Counted(1, "session") +
                            Counted(2, "\x13\1") + Counted(1, "n") +
                            Counted(2, "\xff\1" + Counted(2, "x") + alpn);
  std::vector<Input> seeds = {
      {{kFirstBytes, 0, "\x16\3\1" + Counted(2, "\1" + Counted(3, hello))}}};
  const std::string kill = absl::StrCat("GET /replica/", kMarkup, kPrivate, "/kill");
  const std::string bearer = "Bearer " + PageKeyOf(kToken);
  for (const char* line : {"GET /", "GET /healthz", "GET /readyz", "GET /status", "GET /metrics",
                           "GET /status.json", "GET /dashboard.js", "POST /drain", kill.c_str()}) {
    seeds.push_back({{kFields, kRemote | kTls, line},
                     {0, 0, "authorization=" + bearer},
                     {0, 0, "host=localhost:7000"},
                     {0, 0, "origin=https://localhost:7000"},
                     {0, 0, "sec-fetch-site=same-origin"},
                     {0, 0, "accept=text/html"},
                     {1, 0, "rank=1"},
                     {1, 0, "force=1"}});
  }
  for (const char* line : {"GET /status.json", "POST /drain?host=node%31&force=1"}) {
    seeds.push_back({{kStream, 0,
                      absl::StrCat(line, " HTTP/1.1\r\nHost: [::1]:7000\r\nAuthorization: ", bearer,
                                   "\r\nContent-Length: 2\r\n\r\nhi")}});
  }
  seeds.push_back(
      {{kStream, 0,
        absl::StrCat("GET /healthz HTTP/1.1\r\n\r\nHEAD /metrics HTTP/1.1\r\n",
                     "Authorization: Basic ", absl::Base64Escape(":" + PageKeyOf(kToken)),
                     "\r\nTransfer-Encoding: chunked\r\n\r\n2;a=b\r\nhi\r\n0\r\n\r\n")}});
  return seeds;
}

}  // namespace

Target HttpTarget() { return {"http", Seeds, Run}; }

}  // namespace muster::fuzz
