// A link's records on their way, and the texts from which a process learns its token.
#include <array>
#include <fstream>
#include <future>

#include "fuzz/target.h"
#include "net/allow_list.h"
#include "net/local_jobs.h"
#include "net/token.h"
#include "support/temp_dir.h"
#include "support/tls_by_hand.h"
#include "support/variable.h"

namespace muster::fuzz {
namespace {

enum Kind : std::uint8_t { kRecords, kTokenFile, kListing, kVariables };

// The first piece is sent. Each later one changes the records, at the place in its first two bytes:
// it cuts or repeats `option` bytes there, or overwrites them with its own.
bool Records(const Input& input) {
  SocketPair sockets;
  auto accepted = std::async(test::Shake, std::move(sockets.far), "token", /*dial=*/false);
  Connection near = test::Shake(std::move(sockets.near), "token", /*dial=*/true);
  Connection far = accepted.get();
  if (input[0].option % 2 != 0) far.TuneForBulk();
  const std::string sent = input[0].body.substr(0, 4096);
  for (std::size_t at = 0; at < sent.size(); at += 100)
    near.SendWhole(BytesOf(sent.substr(at, 100)));

  std::string wire = Drain(far.fd());
  for (const Piece& edit : std::span(input).subspan(1)) {
    if (edit.body.size() < 2 || wire.size() > 16384) continue;
    const std::size_t at = (static_cast<std::uint8_t>(edit.body[0]) +
                            (256U * static_cast<std::uint8_t>(edit.body[1]))) %
                           (wire.size() + 1);
    const std::string repeated = wire.substr(at, edit.option);
    const std::array<std::string, 3> choices = {"", repeated + repeated, edit.body.substr(2, 4096)};
    wire.replace(at, edit.option, choices[edit.kind % choices.size()]);
  }
  Send(near.fd(), wire);
  near.StopSending();
  std::string received(sent.size() + 1, '\0');
  std::size_t filled = 0;
  while (far.ReceiveSome(std::as_writable_bytes(std::span(received)), filled)) {
    Require(filled <= sent.size(), "more arrived than was sent");
  }
  Require(sent.starts_with(received.substr(0, filled)), "what arrived is not what was sent");
  return filled == sent.size();
}

bool TokenFile(const Input& input) {
  static const test::TempDir folder;
  const std::string path = folder / "token";
  std::ofstream(path) << input[0].body;
  const test::ScopedVariable none("MUSTER_TOKEN", "");
  const test::ScopedVariable named("MUSTER_TOKEN_FILE", path);
  const absl::StatusOr<Token> token = FindToken();
  RequirePrintable(token.status());
  if (!token.ok()) return false;
  // `muster run` hands it on in that way.
  const test::ScopedVariable passed("MUSTER_TOKEN", token->secret);
  const absl::StatusOr<Token> again = FindToken();  // It refuses the path of a file.
  Require(!token->secret.empty() && (!again.ok() || again->secret == token->secret),
          "workers get another");
  return true;
}

bool Listing(const Input& input) {
  const std::optional<LocalJob> job = DecodeLocalJob(input[0].body);
  Require(!job || (!job->addresses.empty() && input[0].body.ends_with(job->token)),
          "a job has no address, or a token from elsewhere");
  return job.has_value();
}

bool Variables(const Input& input) {
  const test::ScopedVariable encryption("MUSTER_ENCRYPTION", input[0].body);
  const test::ScopedVariable allow("MUSTER_TORCHFT_ALLOW", input.back().body);
  const absl::Status token = FindToken("given").status();
  const absl::Status ranges = TorchftRanges().status();
  RequirePrintable(token);
  RequirePrintable(ranges);
  return token.ok() && ranges.ok();
}

bool Run(const Input& input) {
  constexpr std::array kParsers = {Records, TokenFile, Listing, Variables};
  return kParsers[input[0].kind % kParsers.size()](input);
}

std::vector<Input> Seeds() {
  return {{{kRecords, 1, std::string(350, 'g')}, {0, 0, LittleEndian(122, 2)}},
          {{kTokenFile, 0, "\xef\xbb\xbf 0123456789abcdef\r\n"}},
          {{kListing, 0, "\1a:1,[::1]:2\ntoken"}},
          {{kVariables, 0, " Off"}, {0, 0, "10.0.0.0/8, fd00::/8"}}};
}

}  // namespace

Target SecretsTarget() { return {"secrets", Seeds, Run}; }

}  // namespace muster::fuzz
