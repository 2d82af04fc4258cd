// One repository's part of the Hugging Face cache. Safe from any thread, and from other processes.
//
//   models--OWNER--NAME/blobs/CHECKSUM          a file's contents; CHECKSUM.incomplete on the way
//   models--OWNER--NAME/snapshots/COMMIT/FILE   a link to the blob
//   models--OWNER--NAME/refs/REVISION           the commit that a branch or tag was last seen at
//   models--OWNER--NAME/.no_exist/COMMIT/FILE   marks a file that the commit does not have
//   models--OWNER--NAME/trees/COMMIT.json       the commit's files, if huggingface_hub listed them
//   .locks/models--OWNER--NAME/CHECKSUM.lock    held by whoever writes the blob
#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace baton::hub {

// The length of a commit or of a small file's checksum (SHA-1), and of a large file's (SHA-256).
inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

bool IsHex(std::string_view text, size_t num_digits);

// Whether `name` stays inside any folder that it is joined to.
bool IsSafeRelativePath(std::string_view name);

absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path);

// The status for an `errno` met while writing `path`, with what the user can do about it.
absl::Status WriteError(int error, const std::filesystem::path& path);
absl::Status CreateParents(const std::filesystem::path& path);

// Every argument becomes part of a path, so the caller checks it first with the functions above.
class RepoCache {
 public:
  RepoCache(const std::filesystem::path& cache_dir, std::string_view repo);

  std::filesystem::path Snapshot(std::string_view commit) const;
  std::filesystem::path Blob(std::string_view checksum) const;
  std::filesystem::path Lock(std::string_view checksum) const;

  std::optional<std::string> FindCommit(std::string_view revision) const;
  absl::Status SaveCommit(std::string_view revision, std::string_view commit) const;

  // Whether the commit has the file on the hub, if the cache has a record of that.
  std::optional<bool> IsOnHub(std::string_view commit, std::string_view file) const;
  absl::Status MarkAbsent(std::string_view commit, std::string_view file) const;

  // Puts a complete blob into a snapshot, in one step.
  absl::Status Link(std::string_view checksum, std::string_view commit,
                    std::string_view file) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace baton::hub
