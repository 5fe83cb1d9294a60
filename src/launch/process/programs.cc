#include "launch/process/programs.h"

#include <sys/epoll.h>

#include <algorithm>
#include <utility>

#include "base/limits.h"
#include "base/process_tree.h"
#include "base/release.h"
#include "base/status.h"
#include "base/time.h"

namespace muster::launch {
namespace {

using Kind = local::Message::Kind;

bool Watch(int events, int fd) {
  epoll_event wanted = {.events = EPOLLIN, .data = {.fd = fd}};
  return epoll_ctl(events, EPOLL_CTL_ADD, fd, &wanted) == 0;
}

}  // namespace

absl::StatusOr<Programs> Programs::Open(int workers) {
  MUSTER_ASSIGN_OR_RETURN(local::Port port, local::Port::Open());
  UniqueFd events(epoll_create1(EPOLL_CLOEXEC));
  if (!Watch(events.get(), port.fd())) return ErrnoError("cannot watch the workers' socket");
  return Programs(std::move(port), std::move(events), workers);
}

Programs::Programs(local::Port port, UniqueFd events, int workers)
    : port_(std::move(port)), events_(std::move(events)), programs_(workers) {}

void Programs::Expect(ReplicaId rank, LaunchId launch) {
  std::erase_if(peers_, [&](const auto& peer) { return peer.second.rank == rank; });
  Program& program = programs_[Raw(rank)];
  program = {.launch = launch, .was_wrapped = program.wrapped || program.was_wrapped};
}

void Programs::Pump(ChildProcesses& children, JobFolder& folder) {
  std::vector<epoll_event> ready(peers_.size() + 1);
  ready.resize(std::max(0, epoll_wait(fd(), ready.data(), static_cast<int>(ready.size()), 0)));
  for (const epoll_event& event : ready) {
    if (event.data.fd != port_.fd()) Read(event.data.fd, children, folder);
  }
  // Last, so that a wrapper's next program is heard only after all that the one before has said.
  while (std::optional<local::Channel> channel = port_.Accept()) {
    const int socket = channel->fd();
    if (Watch(fd(), socket)) peers_.emplace(socket, Peer{*std::move(channel)});
  }
}

void Programs::Read(int fd, ChildProcesses& children, JobFolder& folder) {
  Peer& peer = peers_.at(fd);
  absl::StatusOr<std::optional<local::Message>> message;
  while ((message = peer.channel.Receive()).ok()) {
    if (!*message) return;
    if (!peer.rank) {
      Greet(peer, **message, children);
    } else if (Program& program = programs_[Raw(*peer.rank)]; program.fd == fd) {
      Note(program, **message, folder);
    }
    if (!peer.rank) break;
  }
  if (peer.rank && programs_[Raw(*peer.rank)].fd == fd) {
    Program& program = programs_[Raw(*peer.rank)];
    program.fd = -1;
    program.in_loop = false;
    children.SetProgram(*peer.rank, 0);
    if (program.stop_signal != 0 && program.wrapped)
      children.Signal(*peer.rank, program.stop_signal);
  }
  peers_.erase(fd);
}

void Programs::Greet(Peer& peer, const local::Message& hello, ChildProcesses& children) {
  const LaunchId launch{hello.number};
  const auto program = std::ranges::find(programs_, launch, &Program::launch);
  if (launch == LaunchId{} || program == programs_.end()) return;
  const ReplicaId rank{static_cast<int>(program - programs_.begin())};
  refusal_.Update(CheckRelease("a worker", hello.text));
  // The next line of a script would take the place of the one that failed, in that one's stage.
  std::string command = CommandOf(peer.channel.peer());
  if (program->wrapped && program->fd < 0 && program->status != 0 && command != program->command) {
    program->passed_over = true;
    return children.Signal(rank, SIGKILL);
  }
  program->command = std::move(command);
  peer.rank = rank;
  program->fd = peer.channel.fd();
  program->wrapped = !children.IsChild(rank, peer.channel.peer());
  program->status.reset();
  program->stages.resize(program->stages_of_exited);
  children.SetProgram(rank, peer.channel.peer());
  for (const std::string& root : program->stages) peer.channel.Send({Kind::kStage, 0, root});
  peer.channel.Send({Kind::kHello, 0, Release()});
}

void Programs::Note(Program& program, const local::Message& message, JobFolder& folder) {
  switch (message.kind) {
    case Kind::kFolder:
      return folder.Note(message.text, message.number);
    case Kind::kRescued:
      return folder.NoteRescue(message.text);
    case Kind::kLoop:
      program.in_loop = message.number != 0;
      break;
    case Kind::kSaved:
      saved_step_ = message.number;
      break;
    case Kind::kUnsaved:
      if (message.number <= saved_step_) break;
      [[fallthrough]];
    case Kind::kProgress:
      saving_at_ = MonotonicNow();
      break;
    case Kind::kStage:
      if (std::ssize(program.stages) < kMaxStages) program.stages.push_back(message.text);
      saved_step_ = 0;
      break;
    case Kind::kMain:
      program.is_main = true;
      break;
    case Kind::kShardLost:
      shard_loss_ = message.text;
      break;
    case Kind::kExit:
      program.status = static_cast<std::uint8_t>(message.number);
      if (program.status == 0) program.stages_of_exited = program.stages.size();
      break;
    case Kind::kHello:
    case Kind::kSignal:
    case Kind::kSave:
      break;
  }
}

pid_t Programs::PidOf(ReplicaId rank) const {
  const auto peer = peers_.find(programs_[Raw(rank)].fd);
  return peer == peers_.end() ? 0 : peer->second.channel.peer();
}

bool Programs::Signal(ReplicaId rank, int signal, bool stops) {
  Program& program = programs_[Raw(rank)];
  if (program.fd < 0) return false;
  if (stops) program.stop_signal = signal;
  peers_.at(program.fd).channel.Send({Kind::kSignal, static_cast<std::uint64_t>(signal)});
  return true;
}

bool Programs::AskToSave() const {
  bool any = false;
  for (const Program& program : programs_) {
    if (program.in_loop) peers_.at(program.fd).channel.Send({Kind::kSave});
    any |= program.in_loop;
  }
  return any;
}

void Programs::Amend(ReplicaId rank, Exit& exit) const {
  const Program& program = programs_[Raw(rank)];
  exit.stages = static_cast<int>(program.stages.size());
  exit.was_main = program.is_main;
  if (program.passed_over) exit.symptom = "failed behind a wrapper that went on to another program";
  const bool never_came = program.was_wrapped && program.command.empty();
  if (!(program.wrapped || never_came) || !exit.clean()) return;
  exit.status = program.status.value_or(0);
  if (!program.status) exit.symptom = "died behind a wrapper that exited with status 0";
}

}  // namespace muster::launch
