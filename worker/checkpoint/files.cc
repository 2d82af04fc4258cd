#include "worker/checkpoint/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/text_file.h"

namespace baton {
namespace {

constexpr std::string_view kLfsPointerStart = "version https://git-lfs.";

absl::Status CannotRead(const std::filesystem::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot read ", path.string()));
}

}  // namespace

absl::StatusOr<MappedFile> MappedFile::Open(const std::filesystem::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return CannotRead(path);
  const absl::Cleanup close_file = [descriptor] { close(descriptor); };

  struct stat info = {};
  if (fstat(descriptor, &info) != 0) return CannotRead(path);
  if (!S_ISREG(info.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(path.string(), " is not a regular file"));
  }
  MappedFile file;
  const auto size = static_cast<size_t>(info.st_size);
  if (size == 0) return file;  // mmap refuses an empty range.

  void* address = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, descriptor, 0);
  if (address == MAP_FAILED) return CannotRead(path);
  file.mapping_ = {static_cast<char*>(address), [size](char* start) { munmap(start, size); }};
  file.size_ = size;
  if (file.contents().starts_with(kLfsPointerStart)) {
    return absl::InvalidArgumentError(absl::StrCat(
        path.string(), " is a Git LFS pointer, not the file itself; run `git lfs pull`"));
  }
  return file;
}

bool EntryExists(const std::filesystem::path& path) {
  std::error_code error;
  return std::filesystem::symlink_status(path, error).type() !=
         std::filesystem::file_type::not_found;
}

absl::Status RequireFolder(const std::filesystem::path& folder) {
  struct stat info = {};
  if (stat(folder.c_str(), &info) != 0) return CannotRead(folder);
  if (!S_ISDIR(info.st_mode)) {
    return absl::InvalidArgumentError(absl::StrCat(folder.string(), " is not a folder"));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::optional<std::string>> ReadOptionalText(const std::filesystem::path& path) {
  if (!EntryExists(path)) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(path));
  ABSL_ASSIGN_OR_RETURN(const std::string_view text, TextOfFile(file.contents(), path.string()));
  return std::string(text);
}

void AppendSample(std::string_view bytes, std::string& sample) {
  constexpr size_t kPieces = 32;
  constexpr size_t kPieceBytes = 128;
  if (bytes.size() <= kPieces * kPieceBytes) {
    sample += bytes;
    return;
  }
  for (size_t index = 0; index < kPieces; ++index) {
    sample += bytes.substr((bytes.size() - kPieceBytes) * index / (kPieces - 1), kPieceBytes);
  }
}

}  // namespace baton
