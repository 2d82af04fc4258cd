// Reading the files of a model folder, with errors that name the file. Safe from any thread.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace baton {

// A whole file, mapped read-only. Moving it does not move its contents.
class MappedFile {
 public:
  // Refuses what is not a regular file, and a Git LFS pointer left in place of one.
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  std::string_view contents() const { return {mapping_.get(), size_}; }

 private:
  MappedFile() = default;

  std::unique_ptr<char, std::function<void(char*)>> mapping_;
  size_t size_ = 0;
};

// Whether the folder has an entry at `path`. A dangling link counts, so that reading it fails
// loudly instead of passing for an absent file.
bool EntryExists(const std::filesystem::path& path);

absl::Status RequireFolder(const std::filesystem::path& folder);

// The contents of a UTF-8 file without its byte-order mark, or nothing if there is no such entry.
absl::StatusOr<std::optional<std::string>> ReadOptionalText(const std::filesystem::path& path);

// Appends up to 4 KiB from across a tensor's `bytes`, the first and the last included.
void AppendSample(std::string_view bytes, std::string& sample);

}  // namespace baton
