#include "base/path.h"

#include <pwd.h>

#include <filesystem>
#include <string>

#include "base/posix.h"
#include "support/status.h"

namespace muster {
namespace {

using std::filesystem::path;
using test::StatusIs;
using testing::HasSubstr;

auto IsRefusedFor(const std::string& reason) {
  return StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(reason));
}

TEST(LocalPathTest, ExpandsHomeDirectoriesAsAShellWould) {
  const path root = getpwnam("root")->pw_dir;  // NOLINT(concurrency-mt-unsafe)
  EXPECT_EQ(*ParseLocalPath("~root/runs"), root / "runs");
  EXPECT_EQ(*ParseLocalPath("~root"), root);
  if (const auto home = GetEnv("HOME")) {
    EXPECT_EQ(*ParseLocalPath("~/runs"), path(*home) / "runs");
  }
  EXPECT_THAT(ParseLocalPath("~no-such-user/runs"), IsRefusedFor("\"~no-such-user\""));
}

TEST(LocalPathTest, MakesOtherPathsAbsoluteAndKeepsTheirOddNames) {
  EXPECT_EQ(*ParseLocalPath("/data/a b/~/s3:/x"), "/data/a b/~/s3:/x");
  for (const char* text : {"saved", "./s3:/x", "12:30:/x", "run:7/x", "../café", "a~"}) {
    EXPECT_EQ(*ParseLocalPath(text), std::filesystem::current_path() / text);
  }
}

TEST(PathOrUrlTest, TakesAUrlAsPeopleAndPathlibSpellIt) {
  for (const char* text : {"s3://bucket/run", " S3://bucket/run// ", "s3:/bucket/run"})
    EXPECT_EQ(ParsePathOrUrl(text).value().native(), "s3://bucket/run") << text;
  EXPECT_EQ(ParsePathOrUrl("file:///tmp/x").value(), "/tmp/x");
  EXPECT_THAT(ParsePathOrUrl("gs://"), IsRefusedFor("names no bucket"));
  EXPECT_THAT(ParsePathOrUrl("gs://bucket\r"), IsRefusedFor("line endings"));
}

TEST(LocalPathTest, RefusesAUrlByItsScheme) {
  for (const char* text : {"s3://b/x", "s3:/b/x", " s3://b", "simplecache::s3://b/x"}) {
    EXPECT_THAT(ParseLocalPath(text), IsRefusedFor("s3://); give a local")) << text;
  }
  EXPECT_THAT(ParseLocalPath("file:///tmp/x"), IsRefusedFor("is a URL (file://)"));
}

TEST(LocalPathTest, RefusesAnEmptyPathAndControlCharacters) {
  EXPECT_THAT(ParseLocalPath(""), IsRefusedFor("empty"));
  EXPECT_THAT(ParseLocalPath("  "), IsRefusedFor("empty"));
  EXPECT_THAT(ParseLocalPath("saved\r"), IsRefusedFor("control character"));
  EXPECT_THAT(ParseLocalPath(std::string("a\0b", 3)), IsRefusedFor("control character"));
}

}  // namespace
}  // namespace muster
