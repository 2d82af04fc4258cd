#include "worker/quantize/files.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

absl::Status CannotWrite(const std::filesystem::path& path) {
  return absl::ErrnoToStatus(errno, absl::StrCat("cannot write ", path.string()));
}

}  // namespace

absl::StatusOr<OpenFile> OpenFile::Open(const std::filesystem::path& path, int flags) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor < 0) return CannotWrite(path);
  return OpenFile(path, descriptor);
}

absl::StatusOr<OpenFile> OpenFile::Create(const std::filesystem::path& path) {
  return Open(path, O_WRONLY | O_CREAT | O_EXCL);
}

absl::StatusOr<OpenFile> OpenFile::Folder(const std::filesystem::path& path) {
  return Open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW);
}

OpenFile::~OpenFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status OpenFile::WriteAt(int64_t offset, std::string_view bytes) const {
  for (int64_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count =
        pwrite(descriptor_, bytes.data() + done, bytes.size() - done, offset + done);
    if (count < 0 && errno != EINTR) return CannotWrite(path_);
    if (count > 0) done += count;
  }
  // Only a hint: Sync reports any failure.
  sync_file_range(descriptor_, offset, std::ssize(bytes), SYNC_FILE_RANGE_WRITE);
  return absl::OkStatus();
}

absl::Status OpenFile::Sync() const {
  // Some file systems cannot sync a folder.
  return fsync(descriptor_) == 0 || errno == EINVAL ? absl::OkStatus() : CannotWrite(path_);
}

// A file system without locks cannot tell.
bool OpenFile::TryLock() const {
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

absl::Status WriteNewFile(const std::filesystem::path& path, std::string_view contents) {
  ABSL_ASSIGN_OR_RETURN(const OpenFile file, OpenFile::Create(path));
  ABSL_RETURN_IF_ERROR(file.WriteAt(0, contents));
  return file.Sync();
}

}  // namespace baton
