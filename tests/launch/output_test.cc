#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <cstdlib>
#include <map>
#include <string>

#include "base/posix.h"
#include "helpers.h"

namespace muster::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pair;

std::map<std::string, int> CountLines(const std::string& text) {
  std::map<std::string, int> counts;
  for (const std::string& line : Lines(text)) ++counts[line];
  return counts;
}

// Appends what can be read without blocking.
void ReadAvailable(const UniqueFd& fd, std::string& text) {
  std::array<char, 65536> buffer = {};
  for (ssize_t size = 0; (size = read(fd.get(), buffer.data(), buffer.size())) > 0;) {
    text.append(buffer.data(), static_cast<std::size_t>(size));
  }
}

// A pipe with a name, that nobody reads until the test does.
struct Fifo {
  Fifo() {
    EXPECT_EQ(mkfifo(path.c_str(), 0600), 0);
    reader.Reset(open(path.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC));
  }
  TempDir dir;
  std::string path = dir / "fifo";
  UniqueFd reader;
};

TEST(OutputTest, KeepsLinesWholeAndStreamsApart) {
  Process job(RunScript("-n 2", R"(r=$MUSTER_RANK; for i in $(seq 500); do
                                     printf '{"rank":'; printf "e" >&2; echo "$r}"; echo $r >&2
                                   done; printf last$r)"),
              {{"MUSTER_LOG", "off"}});
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_THAT(CountLines(job.out()),
              ElementsAre(Pair("last0", 1), Pair("last1", 1), Pair(R"({"rank":0})", 500),
                          Pair(R"({"rank":1})", 500)));
  EXPECT_THAT(CountLines(job.err()), ElementsAre(Pair("e0", 500), Pair("e1", 500)));
}

TEST(OutputTest, KeepsLongLinesWholeWhenBothStreamsShareAPipe) {
  Process job(InShell(R"(exec "$@" 2>&1)", RunScript("-n 2", R"(
    line=$(head -c 200000 /dev/zero | tr '\0' $MUSTER_RANK)
    for i in $(seq 10); do echo $line; echo $line >&2; done)")),
              {{"MUSTER_LOG", "off"}});
  EXPECT_EQ(job.Wait(), 0);
  const std::map<std::string, int> expected = {{std::string(200000, '0'), 20},
                                               {std::string(200000, '1'), 20}};
  EXPECT_TRUE(CountLines(job.out()) == expected);
}

TEST(OutputTest, RelaysAnEndlessLineBeforeItEnds) {
  Process job(RunScript("-n 1", "head -c 3000000 /dev/zero; sleep 600"));
  ASSERT_TRUE(Eventually([&] { return job.out().size() >= 3000000 - (1 << 20); }));
  EXPECT_EQ(job.out().find('\n'), std::string::npos);
}

TEST(OutputTest, AClosedPipeEndsTheJob) {
  Process job(
      InShell(R"("$@" | head -n 1; exit ${PIPESTATUS[0]})", RunScript("-n 1", "exec yes pid $$")));
  const pid_t worker = AwaitPid(job);
  EXPECT_EQ(job.Wait(), 128 + SIGPIPE);
  EXPECT_EQ(StateOf(worker), 'Z');
}

TEST(OutputTest, AFullDiskFailsTheJobOnlyAtItsEnd) {
  Process job(InShell(R"(exec "$@" >/dev/full)", RunScript("-n 1", "seq 100000; echo end >&2")));
  EXPECT_EQ(job.Wait(), 1);
  EXPECT_THAT(job.err(), HasSubstr("cannot write to stdout: No space left"));
  EXPECT_THAT(Lines(job.err()), testing::Contains("end"));
}

TEST(OutputTest, ALogThatReachesTheLimitOnAFilesSizeOnlyLosesLines) {
  const TempDir dir;
  Process job(InShell(R"(ulimit -f 1; "$@" | tail -n 1; exit ${PIPESTATUS[0]})",
                      RunScript("-n 1 --log-dir " + dir.path(), "seq 10000")));
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_EQ(job.out(), "10000\n");
  EXPECT_THAT(job.err(), HasSubstr("File too large"));
}

TEST(OutputTest, RunsWithBothStreamsClosed) {
  Process job(InShell(R"(exec "$@" >&- 2>&-)", RunScript("-n 2", "echo a; echo b >&2")));
  EXPECT_EQ(job.Wait(), 0);
}

TEST(OutputTest, AStalledReaderHoldsUpWritersButNotRestartsOrTheExit) {
  const Fifo fifo;
  const TempDir dir;
  Process job(InShell(R"(exec "$@" >"$FIFO" 2>&1)",
                      RunScript("-n 1", R"(echo $$ >> "$DIR/pids"; exec yes)")),
              {{"FIFO", fifo.path}, {"DIR", dir.path()}});
  const auto await_start = [&](std::size_t count) {
    EXPECT_TRUE(Eventually([&] { return Lines(ReadFile(dir / "pids")).size() == count; }));
    return std::stoi(Lines(ReadFile(dir / "pids")).at(count - 1));
  };
  const auto written = [](pid_t pid) {
    const std::string io = ReadFile(absl::StrCat("/proc/", pid, "/io"));
    return std::stoll(io.substr(io.find("wchar:") + 6));
  };
  const pid_t first = await_start(1);
  ASSERT_TRUE(Eventually([&] { return written(first) > 4'000'000; }));
  kill(first, SIGKILL);
  const pid_t second = await_start(2);
  ASSERT_TRUE(Eventually([&] { return written(second) > 30'000 && StateOf(second) == 'S'; }));
  EXPECT_LT(written(second), 1'000'000);
  job.Signal(SIGTERM);
  EXPECT_EQ(job.Wait(), 128 + SIGTERM);
  EXPECT_EQ(StateOf(second), 'Z');
}

TEST(OutputTest, ASlowReaderLosesNothing) {
  const Fifo fifo;
  Process job(InShell(R"(exec "$@" >"$FIFO")", RunScript("-n 2", "yes 123456789 | head -n 600000")),
              {{"FIFO", fifo.path}});
  std::string text;
  ASSERT_TRUE(Eventually([&] {
    ReadAvailable(fifo.reader, text);
    return text.size() >= 12'000'000;
  }));
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_THAT(CountLines(text), ElementsAre(Pair("123456789", 1'200'000)));
}

TEST(OutputTest, ShowsAStatusOnATerminalAtOnceAndClearsItForALine) {
  const UniqueFd terminal(posix_openpt(O_RDWR | O_NOCTTY | O_NONBLOCK | O_CLOEXEC));
  std::array<char, 64> name = {};
  ASSERT_EQ(unlockpt(terminal.get()), 0);
  ASSERT_EQ(ptsname_r(terminal.get(), name.data(), name.size()), 0);
  const TempDir dir;
  Process job(InShell(R"(exec "$@" >"$TTY" 2>&1)", RunScript("-n 1", R"(
    await() { until [ -e "$DIR/$1" ]; do sleep 0.01; done; }
    printf "terminal=$MUSTER_TERMINAL\r" >&2; await first; echo result
    await second; printf 'again\r' >&2)")),
              {{"TTY", name.data()}, {"DIR", dir.path()}});
  std::string screen;
  const auto shows = [&](const std::string& text) {
    return Eventually([&] {
      ReadAvailable(terminal, screen);
      return absl::StrContains(screen, text);
    });
  };
  ASSERT_TRUE(shows("terminal=1"));
  WriteFile(dir / "first", "");
  ASSERT_TRUE(shows("result\r\n"));
  WriteFile(dir / "second", "");
  ASSERT_TRUE(shows("0 heals"));
  EXPECT_EQ(job.Wait(), 0);
  EXPECT_THAT(screen, HasSubstr("\r\x1b[Kresult\r\n"));
  EXPECT_THAT(screen.substr(screen.find("again")), HasSubstr("\r\x1b[K"));
  EXPECT_THAT(screen, HasSubstr("the dashboard is at http://127.0.0.1:"));
  EXPECT_EQ(Lines(screen).size(), 3);
}

}  // namespace
}  // namespace muster::test
