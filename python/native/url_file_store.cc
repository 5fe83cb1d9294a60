// Checkpoints behind URLs, by way of python/muster/_url_file_store.py.

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_cat.h>

#include "base/interrupt.h"
#include "base/status.h"
#include "base/text.h"
#include "bindings.h"
#include "state/checkpoint/file_store.h"

namespace muster::python {
namespace {

using Path = FileStore::Path;

// Each request takes long to begin, and each call waits for the interpreter lock.
constexpr std::size_t kBytesPerCall = std::size_t{16} << 20U;

// `body` gets the module and the URL. A file that is not there gives `missing`.
absl::Status Call(const char* what, const Path& url,
                  absl::FunctionRef<void(const nb::module_&, const nb::str&)> body,
                  absl::StatusCode missing = absl::StatusCode::kUnavailable) {
  absl::Status status;
  status.Update(RunLocked([&] {
    try {
      body(nb::module_::import_("muster._url_file_store"), TextOf(url.native()));
    } catch (const nb::python_error& error) {
      if (!error.matches(PyExc_Exception)) throw;
      status = {
          error.matches(PyExc_FileNotFoundError) ? missing : absl::StatusCode::kUnavailable,
          absl::StrCat(what, " ", QuotedPath(url), ": ", BytesOfText(nb::type_name(error.type())),
                       ": ", Printable(BytesOfText(nb::str(error.value()))))};
    }
  }));
  return status;
}

class UrlInput final : public InputFile {
 public:
  UrlInput(Path url, std::uint64_t size) : url_(std::move(url)), size_(size) {}

  std::uint64_t size() const override { return size_; }

  absl::Status Read(std::uint64_t offset, std::span<std::byte> bytes) override {
    if (offset < start_ || offset + bytes.size() > start_ + window_.size())
      MUSTER_RETURN_IF_ERROR(Fetch(offset, std::max(bytes.size(), kBytesPerCall)));
    if (offset + bytes.size() > start_ + window_.size())
      return DamageError(url_, "it is cut short");
    std::copy_n(window_.data() + (offset - start_), bytes.size(), bytes.begin());
    return absl::OkStatus();
  }

 private:
  absl::Status Fetch(std::uint64_t offset, std::uint64_t bytes) {
    start_ = offset;
    window_.clear();
    const auto read = [&](const nb::module_& urls, const nb::str& url) {
      const auto got =
          nb::cast<nb::bytes>(urls.attr("read")(url, offset, std::min(size_, offset + bytes)));
      const auto* first = static_cast<const std::byte*>(got.data());
      window_.assign(first, first + got.size());
      NoteFileProgress();
    };
    return Call("cannot read", url_, read, absl::StatusCode::kDataLoss);
  }

  const Path url_;
  const std::uint64_t size_;
  std::uint64_t start_ = 0;
  std::vector<std::byte> window_;
};

class UrlOutput final : public OutputFile {
 public:
  explicit UrlOutput(Path url) : url_(std::move(url)) {}
  UrlOutput(const UrlOutput&) = delete;
  UrlOutput& operator=(const UrlOutput&) = delete;

  ~UrlOutput() override {
    if (upload_.is_valid()) {
      Call("cannot write", url_, [&](auto&&...) {
        std::exchange(upload_, {}).attr("discard")();
      }).IgnoreError();
    }
    upload_.release();  // Without the lock, it can only be left.
  }

  absl::Status Append(std::span<const std::byte> bytes) override {
    unsent_.insert(unsent_.end(), bytes.begin(), bytes.end());
    return unsent_.size() < kBytesPerCall ? absl::OkStatus() : Send();
  }

  absl::Status Finish() override {
    MUSTER_RETURN_IF_ERROR(Send());
    return Call("cannot write", url_, [&](auto&&...) {
      upload_.attr("finish")();
      upload_.reset();
    });
  }

 private:
  absl::Status Send() {
    MUSTER_RETURN_IF_ERROR(CheckInterrupt());
    return Call("cannot write", url_, [&](const nb::module_& urls, const nb::str& url) {
      if (!upload_.is_valid()) upload_ = urls.attr("Upload")(url);
      upload_.attr("append")(nb::bytes(unsent_.data(), unsent_.size()));
      unsent_.clear();
      NoteFileProgress();
    });
  }

  const Path url_;
  nb::object upload_;
  std::vector<std::byte> unsent_;
};

class UrlFileStore final : public FileStore {
 public:
  absl::StatusOr<std::vector<Entry>> List(const Path& directory) override {
    std::vector<Entry> entries;
    MUSTER_RETURN_IF_ERROR(Call("cannot list", directory, [&](auto& urls, auto& url) {
      for (const nb::handle entry : urls.attr("entries")(url))
        entries.push_back({BytesOfText(entry[0]), nb::cast<bool>(entry[1])});
    }));
    return entries;
  }

  std::optional<absl::Time> Modified(const Path& file) override {
    std::optional<absl::Time> time;
    const absl::Status status = Call(
        "cannot read", file,
        [&](auto& urls, auto& url) {
          time = absl::UnixEpoch() + absl::Seconds(nb::cast<double>(urls.attr("modified")(url)));
        },
        absl::StatusCode::kNotFound);
    // A lock that cannot be looked at is not known to be dead.
    return status.ok() || absl::IsNotFound(status) ? time : absl::InfiniteFuture();
  }

  absl::StatusOr<std::unique_ptr<InputFile>> Open(const Path& file) override {
    std::uint64_t size = 0;
    MUSTER_RETURN_IF_ERROR(Call(
        "cannot read", file,
        [&](auto& urls, auto& url) { size = nb::cast<std::uint64_t>(urls.attr("size")(url)); },
        absl::StatusCode::kDataLoss));
    return std::make_unique<UrlInput>(file, size);
  }

  absl::StatusOr<std::unique_ptr<OutputFile>> Create(const Path& file) override {
    return std::make_unique<UrlOutput>(file);
  }

  absl::Status Put(const Path& file, absl::string_view text) override {
    return Call("cannot write", file, [&](auto& urls, auto& url) {
      urls.attr("put")(url, nb::bytes(text.data(), text.size()));
    });
  }

  absl::Status Link(const Path& file, const Path& name) override {
    return Call("cannot copy", file,
                [&](auto& urls, auto& url) { urls.attr("copy")(url, TextOf(name.native())); });
  }

  void Remove(const Path& file) override {
    Call("cannot remove", file, [](auto& urls, auto& url) {
      urls.attr("remove")(url);
    }).IgnoreError();
  }
};

}  // namespace

void UseFsspecForUrls() {
  static auto* const store = new UrlFileStore;
  SetUrlFileStore(*store);
}

}  // namespace muster::python
