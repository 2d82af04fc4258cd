#include "services/hub/cache.h"

#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <sstream>
#include <system_error>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "proto/json.h"

namespace baton::hub {
namespace {

namespace fs = std::filesystem;

// A name beside `path` that no other thread on this host uses.
fs::path TemporaryBeside(const fs::path& path) {
  return path.parent_path() / absl::StrCat(".", path.filename().string(), ".", gettid(), ".tmp");
}

absl::Status Replace(const fs::path& temporary, const fs::path& path) {
  std::error_code error;
  fs::rename(temporary, path, error);
  return error ? WriteError(error.value(), path) : absl::OkStatus();
}

absl::Status WriteFile(const fs::path& path, std::string_view contents) {
  std::ofstream file(path, std::ios::binary);
  file << contents << std::flush;
  return file ? absl::OkStatus() : WriteError(errno, path);
}

}  // namespace

bool IsHex(std::string_view text, size_t num_digits) {
  return text.size() == num_digits &&
         text.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

bool IsSafeRelativePath(std::string_view name) {
  for (const std::string_view part : absl::StrSplit(name, '/')) {
    if (part.empty() || part == "." || part == "..") return false;
  }
  return std::ranges::none_of(name, absl::ascii_iscntrl);
}

absl::StatusOr<std::string> ReadFile(const fs::path& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read ", path.string()));
  std::ostringstream contents;
  contents << file.rdbuf();
  return contents.str();
}

absl::Status WriteError(int error, const fs::path& path) {
  const bool full = error == ENOSPC || error == EDQUOT;
  return {
      full ? absl::StatusCode::kResourceExhausted : absl::StatusCode::kFailedPrecondition,
      absl::StrCat("cannot write ", path.string(), ": ", std::generic_category().message(error),
                   full ? "; free some space, or" : ";", " set HF_HUB_CACHE to another folder")};
}

absl::Status CreateParents(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path.parent_path(), error);
  return error ? WriteError(error.value(), path.parent_path()) : absl::OkStatus();
}

RepoCache::RepoCache(const fs::path& cache_dir, std::string_view repo)
    : folder_(cache_dir / absl::StrCat("models--", absl::StrReplaceAll(repo, {{"/", "--"}}))) {}

fs::path RepoCache::Snapshot(std::string_view commit) const {
  return folder_ / "snapshots" / commit;
}

fs::path RepoCache::Blob(std::string_view checksum) const { return folder_ / "blobs" / checksum; }

fs::path RepoCache::Lock(std::string_view checksum) const {
  return folder_.parent_path() / ".locks" / folder_.filename() / absl::StrCat(checksum, ".lock");
}

std::optional<std::string> RepoCache::FindCommit(std::string_view revision) const {
  if (IsHex(revision, kSha1Digits)) return std::string(revision);
  std::string commit = ReadFile(folder_ / "refs" / revision).value_or("");
  absl::StripAsciiWhitespace(&commit);
  if (!IsHex(commit, kSha1Digits)) return std::nullopt;
  return commit;
}

absl::Status RepoCache::SaveCommit(std::string_view revision, std::string_view commit) const {
  if (FindCommit(revision) == commit) return absl::OkStatus();
  const fs::path path = folder_ / "refs" / revision;
  ABSL_RETURN_IF_ERROR(CreateParents(path));
  ABSL_RETURN_IF_ERROR(WriteFile(TemporaryBeside(path), commit));
  return Replace(TemporaryBeside(path), path);
}

std::optional<bool> RepoCache::IsOnHub(std::string_view commit, std::string_view file) const {
  std::error_code error;
  if (fs::exists(folder_ / ".no_exist" / commit / file, error)) return false;
  const absl::StatusOr<Json> tree =
      ParseJson(ReadFile(folder_ / "trees" / absl::StrCat(commit, ".json")).value_or(""), "tree");
  const Json* files = tree.ok() ? FindMember(*tree, "files") : nullptr;
  if (files == nullptr || !files->is_object()) return std::nullopt;
  return FindMember(*files, file) != nullptr;
}

absl::Status RepoCache::MarkAbsent(std::string_view commit, std::string_view file) const {
  if (IsOnHub(commit, file) == false) return absl::OkStatus();
  const fs::path path = folder_ / ".no_exist" / commit / file;
  ABSL_RETURN_IF_ERROR(CreateParents(path));
  return WriteFile(path, "");
}

absl::Status RepoCache::Link(std::string_view checksum, std::string_view commit,
                             std::string_view file) const {
  const fs::path path = Snapshot(commit) / file;
  const fs::path temporary = TemporaryBeside(path);
  ABSL_RETURN_IF_ERROR(CreateParents(path));
  std::error_code error;
  fs::remove(temporary, error);
  // Relative, so that the cache can be moved or mounted elsewhere.
  fs::create_symlink(Blob(checksum).lexically_relative(path.parent_path()), temporary, error);
  // Some network and removable file systems have no links.
  return Replace(error ? Blob(checksum) : temporary, path);
}

}  // namespace baton::hub
