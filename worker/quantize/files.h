// Writing files so that a failure is never silent. Errors name the file. Each is for one thread.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace baton {

// A file or a folder that is open.
class OpenFile {
 public:
  // Fails if it exists.
  static absl::StatusOr<OpenFile> Create(const std::filesystem::path& path);
  static absl::StatusOr<OpenFile> Folder(const std::filesystem::path& path);

  OpenFile(OpenFile&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~OpenFile();

  // Also starts to move the bytes to the disk.
  absl::Status WriteAt(int64_t offset, std::string_view bytes) const;
  // Returns when all is on the disk.
  absl::Status Sync() const;
  // Whether no other process has it locked. If so, this one has until it is closed.
  bool TryLock() const;

 private:
  static absl::StatusOr<OpenFile> Open(const std::filesystem::path& path, int flags);
  OpenFile(std::filesystem::path path, int descriptor)
      : path_(std::move(path)), descriptor_(descriptor) {}

  std::filesystem::path path_;
  int descriptor_;
};

absl::Status WriteNewFile(const std::filesystem::path& path, std::string_view contents);

}  // namespace baton
