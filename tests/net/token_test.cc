#include "net/token.h"

#include <filesystem>
#include <fstream>
#include <future>
#include <set>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "net/encryption.h"
#include "net/keys.h"
#include "support/status.h"
#include "support/temp_dir.h"
#include "support/variable.h"

namespace muster::test {
namespace {

namespace fs = std::filesystem;
using absl::StatusCode;
using testing::AllOf;
using testing::HasSubstr;
using testing::SizeIs;

class TokenTest : public testing::Test {
 protected:
  const TempDir folder_;
  const fs::path home_ = folder_.path();
  const fs::path file_ = home_ / ".muster/token";
  const ScopedVariable home_variable_{"HOME", home_};
  const ScopedVariable no_token_{"MUSTER_TOKEN", ""};
  const ScopedVariable no_file_{"MUSTER_TOKEN_FILE", ""};
};

TEST_F(TokenTest, ProcessesThatStartAtOnceMakeOneThatOnlyTheUserCanRead) {
  std::vector<std::future<Token>> starts;
  starts.reserve(16);
  for (int i = 0; i < 16; ++i) starts.push_back(std::async([] { return FindToken().value(); }));
  std::set<std::string> secrets;
  for (std::future<Token>& start : starts) {
    const Token token = start.get();
    EXPECT_FALSE(token.given());
    EXPECT_OK(token.on_other_hosts);
    secrets.insert(token.secret);
  }
  EXPECT_THAT(secrets, testing::ElementsAre(SizeIs(32)));
  EXPECT_EQ(fs::status(file_).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_EQ(std::distance(fs::directory_iterator(file_.parent_path()), {}), 1);

  fs::remove(file_);
  EXPECT_FALSE(secrets.contains(FindToken()->secret));
}

TEST_F(TokenTest, AnArgumentComesFirstThenTheVariableAndThenTheNamedFile) {
  std::ofstream(home_ / "saved") << "\xef\xbb\xbf of a file\r\n";
  const ScopedVariable named("MUSTER_TOKEN_FILE", " ~/saved ");
  EXPECT_EQ(FindToken()->secret, "of a file");
  const ScopedVariable variable("MUSTER_TOKEN", "of the variable\n");
  EXPECT_EQ(FindToken()->secret, "of the variable");
  EXPECT_EQ(FindToken("given")->secret, "given");
  EXPECT_FALSE(fs::exists(file_));
}

TEST_F(TokenTest, ANamedFileThatWillNotDoIsAnErrorAndNeverTheUsersOwn) {
  std::ofstream(home_ / "empty") << " \n";
  std::ofstream(home_ / "utf16") << std::string("\xff\xfet\0o\0", 6);
  for (const char* name : {"~/absent", "~/empty", "~/utf16", "~", "/dev/zero"}) {
    const ScopedVariable named("MUSTER_TOKEN_FILE", name);
    EXPECT_THAT(FindToken(), StatusIs(StatusCode::kInvalidArgument, HasSubstr("MUSTER_TOKEN_FILE")))
        << name;
  }
}

TEST_F(TokenTest, ThePathOfAFileIsNotTakenForTheToken) {
  std::ofstream(home_ / "saved") << "secret";
  const ScopedVariable mistaken("MUSTER_TOKEN", "~/saved");
  EXPECT_THAT(FindToken(), StatusIs(StatusCode::kInvalidArgument, HasSubstr("MUSTER_TOKEN_FILE")));
  const ScopedVariable base64("MUSTER_TOKEN", "/k3Jq/0Zr8+aW1vQxw==");
  EXPECT_OK(FindToken());
}

TEST_F(TokenTest, AFileThatOthersCanReadIsNeverUsed) {
  const std::string exposed = FindToken()->secret;
  fs::permissions(file_, fs::perms::group_read, fs::perm_options::add);
  EXPECT_EQ(FindToken()->secret, exposed);  // Its folder still keeps them out.
  fs::permissions(file_.parent_path(), fs::perms::group_exec, fs::perm_options::add);
  ASSERT_OK_AND_ASSIGN(const Token token, FindToken());
  EXPECT_NE(token.secret, exposed);
  EXPECT_THAT(token.on_other_hosts,
              StatusIs(StatusCode::kInvalidArgument,
                       AllOf(HasSubstr("open to other users"), HasSubstr("MUSTER_TOKEN"))));
}

TEST_F(TokenTest, WithNoHomeFolderOneHostStillAgrees) {
  const ScopedVariable nowhere("HOME", home_ / "absent");
  ASSERT_OK_AND_ASSIGN(const Token token, FindToken());
  EXPECT_THAT(token.secret, AllOf(SizeIs(32), FindToken()->secret));
  EXPECT_THAT(token.on_other_hosts, StatusIs(StatusCode::kInvalidArgument, HasSubstr("absent")));
}

TEST(ShortTokenTest, ServesOnlyLoopback) {
  const auto check = [](const char* host, std::size_t length) {
    return CheckTokenFor(Resolve({host, 1})->front(), std::string(length, 'x'));
  };
  EXPECT_OK(check("127.0.0.1", 1));
  EXPECT_OK(check("0.0.0.0", 16));
  EXPECT_THAT(check("0.0.0.0", 15), StatusIs(StatusCode::kInvalidArgument, HasSubstr("guess")));
}

TEST(EncryptionTest, OnlyAClearNoTurnsItOff) {
  const auto read = [](const char* text) {
    const ScopedVariable variable("MUSTER_ENCRYPTION", text);
    return ReadEncryption();
  };
  for (const char* text : {"", "on", "1", "True"})
    EXPECT_EQ(*read(text), Encryption::kBetweenHosts);
  for (const char* text : {" OFF\r", "0", "no", "false"}) EXPECT_EQ(*read(text), Encryption::kOff);
  EXPECT_EQ(*read("Always"), Encryption::kAlways);

  const ScopedVariable misspelt("MUSTER_ENCRYPTION", "of");
  EXPECT_THAT(FindToken("given"), StatusIs(StatusCode::kInvalidArgument, HasSubstr("\"of\"")));
  EXPECT_EQ(EncryptionOfProcess(), Encryption::kBetweenHosts);
}

// Prometheus's files hold what the token gave in an earlier release. From RFC 4231.
TEST(KeysTest, AreHmacSha256) {
  EXPECT_EQ(DeriveHexKey("Jefe", "what do ya want for nothing?"),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
}

}  // namespace
}  // namespace muster::test
