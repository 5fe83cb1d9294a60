#include "worker/replica/supervisor_link.h"

#include <pthread.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <utility>

#include "base/log.h"
#include "base/release.h"
#include "base/time.h"
#include "base/wait.h"
#include "worker/replica/signal_delay.h"
#include "worker/replica/stack_dump.h"

namespace muster {
namespace {

using Kind = local::Message::Kind;

constexpr absl::Duration kTimeToAnswer = absl::Minutes(1);

// Never freed, as its thread runs until the process ends.
std::atomic<SupervisorLink*> supervised = nullptr;

}  // namespace

SupervisorLink& SupervisorLink::Open(LaunchId launch) {
  static auto* const unsupervised = new SupervisorLink({});
  if (launch == LaunchId{}) return *unsupervised;
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  if (supervised == nullptr) on_exit([](int status, void*) { NoteExit(status); }, nullptr);
  if (supervised == nullptr || supervised.load()->process_ != getpid()) {
    supervised = new SupervisorLink(launch);
  }
  PrintStackOnAbort();
  return *supervised;
}

void SupervisorLink::SendIfOpen(const local::Message& message) {
  const SupervisorLink* const link = supervised;
  if (link != nullptr && link->process_ == getpid()) link->Send(message);
}

void SupervisorLink::NoteExit(int status) {
  SendIfOpen({Kind::kExit, static_cast<std::uint8_t>(status)});
}

void SupervisorLink::NoteMain() { SendIfOpen({Kind::kMain}); }

void SupervisorLink::NoteShardLost(const std::string& how) {
  SendIfOpen({Kind::kShardLost, 0, how});
}

SupervisorLink::SupervisorLink(LaunchId launch) : process_(getpid()) {
  const std::optional<std::string> address = GetEnv(local::kAddressVariable);
  if (launch == LaunchId{} || !address) return;
  absl::StatusOr<local::Channel> channel = local::Channel::Dial(*address);
  if (!channel.ok()) {
    LogDebug(channel.status().message());
    return;
  }
  channel_ = *std::move(channel);
  Send({Kind::kHello, Raw(launch), Release()});
  std::optional<local::Message> message;
  while ((message = Await(MonotonicNow() + kTimeToAnswer)) && message->kind == Kind::kStage) {
    earlier_stages_.push_back(message->text);
  }
  if (message) refusal_ = CheckRelease("`muster run`", message->text);
  std::thread([this] { Run(); }).detach();
}

void SupervisorLink::Send(const local::Message& message) const {
  if (channel_) channel_->Send(message);
}

// Empty once the channel has closed, or the time is over.
std::optional<local::Message> SupervisorLink::Await(absl::Time deadline) const {
  for (pollfd entry = {channel_->fd(), POLLIN, 0};
       WaitReadyUninterruptibly({&entry, 1}, deadline);) {
    absl::StatusOr<std::optional<local::Message>> message = channel_->Receive();
    if (!message.ok()) break;
    if (*message) return *std::move(message);
  }
  return std::nullopt;
}

void SupervisorLink::Run() {
  pthread_setname_np(pthread_self(), "muster-run");
  // A handler of the program's must run on a thread of the program's, whose wait it then ends.
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr);
  while (const std::optional<local::Message> message = Await(absl::InfiniteFuture())) {
    if (message->kind == Kind::kSave) save_wanted_ = true;
    if (message->kind == Kind::kSignal && message->number < NSIG) {
      const int signal = static_cast<int>(message->number);
      if (signal != SIGUSR1 && IsLeftToProgram(signal)) program_was_signalled_ = true;
      TakeSignal(signal);
    }
  }
}

}  // namespace muster
