#include "coordinator/compat/torchft/lighthouse_link.h"

#include <algorithm>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "base/log.h"
#include "base/text.h"
#include "base/time.h"
#include "base/wait.h"
#include "coordinator/compat/torchft/codec.h"
#include "rpc/stream/client_stream.h"

namespace muster::torchft {
namespace {

// A connection on which a heartbeat takes this long is given up, as its host may be gone.
constexpr absl::Duration kHeartbeatTimeout = absl::Seconds(10);

}  // namespace

LighthouseLink::LighthouseLink(std::shared_ptr<UnaryClient> lighthouse, Options options)
    : lighthouse_(std::move(lighthouse)),
      options_(std::move(options)),
      name_("the Lighthouse at " + Printable(lighthouse_->address().ToString())),
      heartbeat_thread_([this] { Beat(); }),
      asker_([this] { Serve(); }) {}

LighthouseLink::~LighthouseLink() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  changed_.notify_all();
  heartbeat_thread_.join();
  asker_.join();
  lighthouse_->Disconnect();
}

void LighthouseLink::Ask(const std::optional<Question>& question) {
  const std::uint64_t number = question ? question->number : 0;
  const std::lock_guard lock(mutex_);
  if (wanted_.exchange(number) == number) return;
  next_ = question;
  if (question) changed_.notify_all();
}

std::string LighthouseLink::Describe() const {
  const std::lock_guard lock(mutex_);
  return absl::StrCat("waiting for ", name_, outage_.ok() ? "" : ": ", outage_.message());
}

void LighthouseLink::Beat() {
  const std::string request = EncodeText(options_.replica_id);
  const auto wanted = [this] { return !stopping_; };
  while (!stopping_) {
    const absl::Status status = ReadTimeout(
        lighthouse_->Call(kLighthouseHeartbeat, request, kHeartbeatTimeout, wanted).status());
    if (absl::IsDeadlineExceeded(status)) {
      lighthouse_->Disconnect();
      ++connections_given_up_;
    }
    std::unique_lock lock(mutex_);
    if (std::exchange(outage_, status).ok() != status.ok() && !stopping_) {
      status.ok() ? LogInfo(name_ + " is back")
                  : LogWarning(absl::StrCat("lost ", name_, ": ", status.message()));
    }
    const absl::Time next =
        MonotonicNow() + std::max(options_.heartbeat_interval, absl::Milliseconds(1));
    while (!stopping_ && MonotonicNow() < next) WaitUntil(changed_, lock, next);
  }
}

void LighthouseLink::Serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return next_ || stopping_; });
    if (stopping_) return;
    const Question question = *std::exchange(next_, std::nullopt);
    lock.unlock();
    absl::StatusOr<Quorum> answer = AskWithRetries(question);
    if (IsWanted(question)) options_.on_answer(question.number, std::move(answer));
  }
}

absl::StatusOr<Quorum> LighthouseLink::AskWithRetries(const Question& question) {
  std::int64_t failures = 0;
  absl::Time last_contact = MonotonicNow();
  Backoff backoff(absl::Milliseconds(100), absl::Milliseconds(200));
  while (true) {
    const absl::Time began = MonotonicNow();
    absl::StatusOr<Quorum> answer = Attempt(question);
    if (answer.ok() || !IsWanted(question)) return answer;
    const absl::Status& error = answer.status();
    // A rank's own time is up too, so another attempt would serve nobody.
    if (absl::IsDeadlineExceeded(error)) return answer;

    const absl::Time now = MonotonicNow();
    if (now - began > absl::Seconds(1)) last_contact = now;  // It was waiting there.
    if (!IsOutage(error) || now - last_contact >= options_.longest_outage) {
      last_contact = now;
      if (++failures > options_.retries && options_.retries >= 0) {
        return absl::Status(IsOutage(error) ? absl::StatusCode::kUnavailable : error.code(),
                            absl::StrFormat("gave up on %s, as quorum_retries is %d: %s", name_,
                                            options_.retries, error.message()));
      }
    }
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, absl::ToChronoMilliseconds(backoff.NextWithJitter()),
                      [&] { return !IsWanted(question); });
  }
}

absl::StatusOr<Quorum> LighthouseLink::Attempt(const Question& question) {
  const std::uint64_t connection = connections_given_up_;
  const absl::StatusOr<std::string> reply = lighthouse_->Call(
      kLighthouseQuorum, Encode(question.member), question.deadline - MonotonicNow(),
      [&] { return IsWanted(question) && connections_given_up_ == connection; });
  return reply.ok() ? DecodeQuorum(*reply) : ReadTimeout(reply.status());
}

}  // namespace muster::torchft
