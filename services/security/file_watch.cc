#include "services/security/file_watch.h"

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <mutex>
#include <system_error>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace baton {
namespace {

// Files are polled, because Kubernetes renews a Secret by swapping a link above them, which inotify
// on the file does not show.
constexpr std::chrono::milliseconds kPollPeriod(500);
// A system's whole bundle of authorities has a quarter of this.
constexpr size_t kMaxFileBytes = size_t{1} << 20;

// A pipe, as from a password manager, can be read only once.
bool CanBeReread(const SecretFile& file) {
  std::error_code ignored;
  return file.path.empty() || std::filesystem::is_regular_file(file.path, ignored);
}

}  // namespace

absl::Status SecretFile::Error(std::string_view problem) const {
  return absl::InvalidArgumentError(absl::StrCat(flag, " ", path, ": ", problem));
}

absl::StatusOr<std::string> ReadSecretFile(const SecretFile& file) {
  if (file.path.empty()) return "";
  if (absl::StrContains(file.path, "-----BEGIN")) {
    return absl::InvalidArgumentError(file.flag + " takes the path of a file, not its contents");
  }
  const auto close = [](std::FILE* stream) { std::fclose(stream); };
  const std::unique_ptr<std::FILE, decltype(close)> stream(std::fopen(file.path.c_str(), "re"));
  if (stream == nullptr) return file.Error(std::generic_category().message(errno));
  std::string raw;
  std::array<char, 4096> chunk{};
  while (std::feof(stream.get()) == 0) {
    raw.append(chunk.data(), std::fread(chunk.data(), 1, chunk.size(), stream.get()));
    if (std::ferror(stream.get()) != 0) return file.Error(std::generic_category().message(errno));
    if (raw.size() > kMaxFileBytes) return file.Error("it is larger than 1 MiB");
  }
  if (absl::StrContains(raw, '\0')) return file.Error("it is binary or UTF-16, not plain text");

  // A file that was joined from several may have a mark at the start of each.
  absl::StrReplaceAll({{"\xEF\xBB\xBF", ""}, {"\r\n", "\n"}, {"\r", "\n"}}, &raw);
  std::string text;
  for (const std::string_view line : absl::StrSplit(raw, '\n')) {
    absl::StrAppend(&text, absl::StripAsciiWhitespace(line), "\n");
  }
  return text;
}

absl::StatusOr<std::unique_ptr<FileWatch>> FileWatch::Start(std::vector<SecretFile> files,
                                                            Apply apply) {
  std::unique_ptr<FileWatch> self(new FileWatch(std::move(files), std::move(apply)));
  ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> texts, self->Read());
  ABSL_RETURN_IF_ERROR(self->apply_(texts));
  const bool has_files = std::ranges::any_of(texts, [](const auto& text) { return !text.empty(); });
  if (has_files && std::ranges::all_of(self->files_, CanBeReread)) {
    self->thread_ = std::jthread(
        [&watch = *self, texts](const std::stop_token& stop) { watch.Watch(texts, stop); });
  }
  return self;
}

FileWatch::FileWatch(std::vector<SecretFile> files, Apply apply)
    : files_(std::move(files)), apply_(std::move(apply)) {}

FileWatch::Texts FileWatch::Read() const {
  std::vector<std::string> texts;
  for (const SecretFile& file : files_) {
    ABSL_ASSIGN_OR_RETURN(texts.emplace_back(), ReadSecretFile(file));
  }
  return texts;
}

void FileWatch::Watch(Texts handled, const std::stop_token& stop) const {
  std::mutex mutex;
  std::unique_lock lock(mutex);
  std::condition_variable_any never;
  Texts latest = handled;
  while (!never.wait_for(lock, stop, kPollPeriod, [&] { return stop.stop_requested(); })) {
    // Only what two reads agree on, so that half of a key never counts as a key.
    const Texts previous = std::exchange(latest, Read());
    if (latest != previous || latest == handled) continue;
    const absl::Status status = latest.ok() ? apply_(*latest) : latest.status();
    LOG_IF(ERROR, !status.ok()) << status.message() << ". What was read before stays in use";
    for (size_t index = 0; status.ok() && index < files_.size(); ++index) {
      const bool is_new = !handled.ok() || (*handled)[index] != (*latest)[index];
      LOG_IF(INFO, is_new && !files_[index].path.empty()) << "Reloaded " << files_[index].flag;
    }
    handled = latest;
  }
}

}  // namespace baton
