#include <csignal>
#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_split.h>
#include <gmock/gmock.h>
#include <nlohmann/json.hpp>

#include "support/process.h"
#include "support/temp_dir.h"
#include "support/wait.h"

namespace muster::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::Not;

std::vector<std::string> Muster(const std::string& arguments) {
  return absl::StrSplit(MUSTER_CLI_PATH " " + arguments, ' ', absl::SkipEmpty());
}

std::string AwaitAddress(Process& server) {
  const std::string line = server.AwaitErr("listening on ").value();
  return line.substr(line.rfind(' ') + 1);
}

Process Worker(const std::string& address, int rank, const std::string& token = "") {
  return Process({COUNTING_WORKER_PATH, "10"}, {{"MUSTER_COORDINATOR", address},
                                                {"MUSTER_RANK", std::to_string(rank)},
                                                {"MUSTER_WORLD_SIZE", "2"},
                                                {"MUSTER_TOKEN", token}});
}

TEST(CliTest, PrintsHelpAndTheVersionToStdout) {
  for (const auto& [arguments, text] : std::vector<std::pair<std::string, std::string>>{
           {"--version", "muster [0-9]+\\.[0-9]+\\.[0-9]+"},
           {"--help", "Commands:.*run.*serve.*Examples:"},
           {"run --help", "muster run -n N.*--heartbeat-timeout D.*default 5s.*Examples:"},
           {"status -h", "muster status \\[HOST:PORT\\] .*default \\$MUSTER_COORDINATOR"},
           {"serve -h", "127.0.0.1:29510.*Examples:"}}) {
    Process muster(Muster(arguments));
    EXPECT_EQ(muster.Wait(), 0);
    EXPECT_THAT(muster.out(), testing::ContainsRegex(text));
    EXPECT_EQ(muster.err(), "");
  }
}

TEST(CliTest, NamesWhatIsWrongAndExitsWithTwo) {
  for (const auto& [arguments, text] : std::vector<std::pair<std::string, std::string>>{
           {"", "a command is required"},
           {"runn", "unknown command \"runn\""},
           {"run -- echo", "-n N is required"},
           {"status head", "head"},
           {"status head:1 tail:2", "unexpected argument \"tail:2\""},
           {"run -n 2", "name the program"},
           {"run -n", "--workers"},
           {"run -n 0 -- echo", "from 1 to 1024"},
           {"run -n 1025 -- echo", "from 1 to 1024"},
           {"run -n 2.5 -- echo", "\"2.5\" is not a whole number"},
           {"run -n 1 -n 2 -- echo", "more than once"},
           {"run --nope -n 2 -- echo", "unknown option \"--nope\""},
           {"run -n 2 --min-replicas 3 -- echo", "--min-replicas"},
           {"run -n 2 --max-restarts -1 -- echo", "--max-restarts"},
           {"run -n 2 --heartbeat-timeout 5 -- echo",
            "--heartbeat-timeout: \"5\" is not a duration"},
           {"run -n 2 --heartbeat-timeout 0 -- echo", "--heartbeat-timeout"},
           {"run -n 2 --drill maim -- echo", "neither kill nor stop"},
           {"run -n 2 --drill kill --drill-interval 0 -- echo", "--drill-interval"},
           {"run -n 2 --drill kill --drill-seed x -- echo", "--drill-seed"},
           {"run -n 2 --drill-seed 1 -- echo", "need --drill"},
           {"serve extra", "unexpected argument \"extra\""},
           {"serve --token secret", "unknown option \"--token\""},
           {"serve --bind 127.0.0.1:99999", "--bind"},
           {"dashboard --key --certificate", "either"},
           {"serve --bind 127.0.0.1:0 --allow 10.0.0.0/99", "--allow"},
           {"serve --bind 127.0.0.1:0 --nodes 2 --min-replicas 3", "--min-replicas"}}) {
    Process muster(Muster(arguments));
    EXPECT_EQ(muster.Wait(), 2) << arguments;
    EXPECT_THAT(muster.err(), HasSubstr(text)) << arguments;
    EXPECT_EQ(muster.out(), "") << arguments;
  }
}

TEST(CliTest, PassesTheProgramsArgumentsOnUntouched) {
  for (const std::string dashes : {"--", ""}) {
    Process muster(Muster("run -n1 --drill=KILL --join-timeout=2M " + dashes +
                          " echo [a,b] ++ --help -n 3 -- $HOME;"));
    EXPECT_EQ(muster.Wait(), 0) << muster.err();
    EXPECT_EQ(muster.out(), "[a,b] ++ --help -n 3 -- $HOME;\n");
  }
}

TEST(ServeTest, RunsAJobAndStaysUpToAnswerLatecomers) {
  Process server(Muster("serve --bind 127.0.0.1:0 --nodes 2"), {{"MUSTER_TOKEN", "secret"}});
  const std::string address = AwaitAddress(server);
  EXPECT_EQ(Worker(address, 0, "wrong").Wait(), 1);
  Process first = Worker(address, 0, "secret");
  Process second = Worker(address, 1, "secret");
  EXPECT_EQ(first.Wait(), 0) << first.err();
  EXPECT_EQ(second.Wait(), 0) << second.err();

  Process late = Worker(address, 1, "secret");
  EXPECT_EQ(late.Wait(), 1);
  EXPECT_THAT(late.err(), HasSubstr("finished"));
  server.Signal(SIGTERM);
  EXPECT_EQ(server.Wait(), 0);
  EXPECT_THAT(server.err(), AllOf(HasSubstr("rank 1 connected"), HasSubstr("finished at step 10"),
                                  Not(HasSubstr("committed")), Not(HasSubstr("secret"))));
}

std::string StatusOf(const std::string& arguments) {
  Process status(Muster("status " + arguments), {{"MUSTER_TOKEN", "secret"}});
  EXPECT_EQ(status.Wait(), 0) << status.err();
  return status.out();
}

TEST(StatusTest, FollowsAJobFromItsStartToItsEnd) {
  Process server(Muster("serve --bind 127.0.0.1:0 --nodes 2"), {{"MUSTER_TOKEN", "secret"}});
  const std::string address = AwaitAddress(server);
  EXPECT_EQ(StatusOf(address), "no process has connected yet\n");

  Process first = Worker(address, 0, "secret");
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(StatusOf(address), "for rank 1"); }));
  Process second = Worker(address, 1, "secret");
  ASSERT_EQ(first.Wait() + second.Wait(), 0);
  EXPECT_THAT(StatusOf(address), HasSubstr("10 of 10, finished"));

  const auto json = nlohmann::json::parse(StatusOf(address + " --json"));
  EXPECT_EQ(json["step"], 10);
  EXPECT_EQ(json["finished"], true);
  EXPECT_EQ(json["failure"], nullptr);
  EXPECT_EQ(json["members"][1]["rank"], 1);
}

TEST(StatusTest, SaysWhyItGotNoAnswer) {
  Process server(Muster("serve --bind 127.0.0.77:0"), {{"MUSTER_TOKEN", "secret"}});
  const std::string address = AwaitAddress(server);
  Process stranger(Muster("status " + address), {{"MUSTER_TOKEN", "guess"}});
  EXPECT_EQ(stranger.Wait(), 1);
  EXPECT_THAT(stranger.err(), HasSubstr("MUSTER_TOKEN"));

  server.Signal(SIGTERM);
  server.Wait();
  Process late(Muster("status " + address));
  EXPECT_EQ(late.Wait(), 1);
  EXPECT_THAT(late.err(), AllOf(HasSubstr(address), HasSubstr("refused")));
}

TEST(ServeTest, FailsOnAPortThatIsTaken) {
  Process first(Muster("serve --bind 127.0.0.1:0 --allow 127.0.0.0/8 --allow ::1"));
  const std::string address = AwaitAddress(first);
  Process second(Muster("serve --bind " + address));
  EXPECT_EQ(second.Wait(), 1);
  EXPECT_THAT(second.err(), HasSubstr(address));
  first.Signal(SIGINT);
  EXPECT_EQ(first.Wait(), 0);
}

TEST(ServeTest, ExitsWhenItCannotWriteItsState) {
  const TempDir dir;
  Process server({MUSTER_CLI_PATH, "serve", "--bind", "127.0.0.1:0", "--state-dir", dir / "state"});
  const std::string address = AwaitAddress(server);
  std::filesystem::remove_all(dir / "state");
  const Process first = Worker(address, 0);
  const Process second = Worker(address, 1);
  EXPECT_EQ(server.Wait(), 1);
  EXPECT_THAT(server.err(), HasSubstr(dir / "state"));
}

}  // namespace
}  // namespace muster::test
