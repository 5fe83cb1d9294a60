#include "launch/output/output_forwarder.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cerrno>
#include <utility>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_replace.h>

#include "base/time.h"

namespace muster::launch {

void OutputForwarder::Attach(ReplicaId rank, LaunchId launch, UniqueFd out, UniqueFd err,
                             std::string tag) {
  Source& source = sources_[Raw(rank)];
  source.launch = launch;
  source.channels[0] = {Stream::kOut, std::move(out), LineBuffer()};
  source.channels[1] = {Stream::kErr, std::move(err), LineBuffer(console_.is_terminal())};
  source.tail = {};
  source.tag = std::move(tag);
}

std::vector<std::string> OutputForwarder::Detach(ReplicaId rank) {
  Source& source = sources_[Raw(rank)];
  for (Channel& channel : source.channels) {
    // Only what is there now: a process that escaped may hold the pipe, and write for ever.
    int left = 0;
    if (channel.pipe.valid()) ioctl(channel.pipe.get(), FIONREAD, &left);
    while (left > 0) {
      const std::size_t size = Read(source, channel);
      left = size == 0 ? 0 : left - static_cast<int>(size);
    }
    Emit(source, channel, channel.buffer.Finish());
    channel.pipe.Reset();
  }
  return source.tail.Lines();
}

void OutputForwarder::AddPollEntries(std::vector<pollfd>& entries) const {
  for (const Source& source : sources_) {
    for (const Channel& channel : source.channels) {
      entries.push_back(
          {.fd = console_.full(channel.stream) ? -1 : channel.pipe.get(), .events = POLLIN});
    }
  }
}

void OutputForwarder::Pump(std::span<const pollfd> entries) {
  const std::size_t first = first_;
  for (std::size_t turn = 0; turn < entries.size(); ++turn) {
    const std::size_t index = (first + turn) % entries.size();
    Source& source = sources_[index / 2];
    Channel& channel = source.channels[index % 2];
    if (entries[index].revents == 0 || !channel.pipe.valid() || console_.full(channel.stream)) {
      continue;
    }
    Read(source, channel);
    if (console_.full(channel.stream)) first_ = index + 1;
  }
}

std::size_t OutputForwarder::Read(Source& source, Channel& channel) {
  const ssize_t size = read(channel.pipe.get(), bytes_.data(), bytes_.size());
  if (size <= 0) {
    if (size == 0 || (errno != EAGAIN && errno != EINTR)) channel.pipe.Reset();
    return 0;
  }
  LineBuffer::Output output = channel.buffer.Add({bytes_.data(), static_cast<std::size_t>(size)});
  if (channel.stream == Stream::kErr) output.lines += channel.buffer.TakeProgress(MonotonicNow());
  Emit(source, channel, std::move(output.lines));
  if (!output.status.empty()) console_.ShowStatus(source.tag + output.status);
  return static_cast<std::size_t>(size);
}

void OutputForwarder::Emit(Source& source, Channel& channel, std::string text) {
  source.tail.Add(text);
  copy_(ReplicaId{static_cast<int>(&source - sources_.data())}, text);
  if (!source.tag.empty() && !text.empty()) {
    const bool ends_line = text.back() == '\n';
    if (ends_line) text.pop_back();
    text =
        absl::StrCat(std::exchange(channel.in_line, !ends_line) ? "" : source.tag,
                     absl::StrReplaceAll(text, {{"\n", "\n" + source.tag}}), ends_line ? "\n" : "");
  }
  console_.Write(channel.stream, source.launch, std::move(text));
}

}  // namespace muster::launch
