#include "coordinator/storage/journal.h"

#include <memory>
#include <string>
#include <vector>

#include <gmock/gmock.h>

#include "base/status.h"
#include "support/status.h"

namespace muster::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

struct Memory final : Storage {
  absl::StatusOr<std::optional<std::string>> Read(Part /*part*/) override { return bytes; }
  absl::Status Replace(Part part, absl::string_view text) override {
    bytes.clear();
    return Append(part, text);
  }
  absl::Status Append(Part /*part*/, absl::string_view text) override {
    bytes += std::string(text);
    ends.push_back(bytes.size());
    return absl::OkStatus();
  }
  std::string NameOf(Part /*part*/) const override { return "the store"; }

  std::string bytes;
  std::vector<std::size_t> ends;
};

// A snapshot with the record 1, and then 2, and 3 with 4.
class JournalTest : public testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(journal_.Rewrite({{.identity = 1}}));
    ASSERT_OK(journal_.Append({{.identity = 2}}));
    ASSERT_OK(journal_.Append({{.identity = 3}, {.identity = 4}}));
    whole_ = memory_->bytes;
  }

  absl::StatusOr<std::vector<std::uint64_t>> Replay(const std::string& bytes) {
    memory_->bytes = bytes;
    std::vector<std::uint64_t> records;
    MUSTER_RETURN_IF_ERROR(
        journal_.Replay([&](const store::Record& record) { records.push_back(record.identity); }));
    return records;
  }

  const std::shared_ptr<Memory> memory_ = std::make_shared<Memory>();
  Journal journal_{memory_};
  std::string whole_;
};

TEST_F(JournalTest, ACrashAtAnyByteOfAnAppendLosesThatAppendAlone) {
  EXPECT_THAT(Replay(whole_).value(), ElementsAre(1, 2, 3, 4));
  for (std::size_t size = memory_->ends[1]; size < whole_.size(); ++size) {
    const std::string cut = whole_.substr(0, size);
    EXPECT_THAT(Replay(cut).value(), ElementsAre(1, 2)) << size;
    // The file's size may reach the disk before its content does.
    const std::string padded = cut + std::string(whole_.size() - size, '\0');
    if (padded == whole_) continue;
    EXPECT_THAT(Replay(padded).value(), ElementsAre(1, 2)) << size;
  }
}

TEST_F(JournalTest, DamageToAnyEarlierByteIsAnError) {
  for (std::size_t at = 0; at < memory_->ends[1]; ++at) {
    std::string damaged = whole_;
    damaged[at] ^= 0x10;
    EXPECT_THAT(Replay(damaged), StatusIs(absl::StatusCode::kDataLoss, HasSubstr("the store")))
        << at;
  }
  for (std::size_t size = 0; size < memory_->ends[0]; ++size) {
    EXPECT_FALSE(Replay(whole_.substr(0, size)).ok()) << size;
  }
}

TEST_F(JournalTest, ALaterFormatIsNamed) {
  whole_[0] = 2;
  EXPECT_THAT(Replay(whole_), StatusIs(absl::StatusCode::kDataLoss, HasSubstr("has format 2")));
}

TEST_F(JournalTest, ItAsksForARewriteBeforeItHasGrownFar) {
  int appends = 0;
  for (; !journal_.wants_rewrite() && appends < 2000; ++appends) {
    ASSERT_OK(journal_.Append({{.identity = 5}}));
  }
  EXPECT_THAT(appends, testing::AllOf(testing::Gt(900), testing::Lt(1024)));
  ASSERT_OK(journal_.Rewrite({{.identity = 6}}));
  EXPECT_FALSE(journal_.wants_rewrite());
}

}  // namespace
}  // namespace muster::test
