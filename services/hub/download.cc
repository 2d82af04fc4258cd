#include "services/hub/download.h"

#include <fcntl.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <filesystem>
#include <memory>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace baton::hub {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kProgressInterval{200};
constexpr size_t kReadBufferBytes = size_t{1} << 20;

class File {
 public:
  // For reading and writing. Creates the file and its folder if need be.
  static absl::StatusOr<File> Open(const fs::path& path) {
    ABSL_RETURN_IF_ERROR(CreateParents(path));
    const int descriptor = open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (descriptor < 0) return WriteError(errno, path);
    return File(descriptor);
  }

  File(File&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  int descriptor() const { return descriptor_; }

 private:
  explicit File(int descriptor) : descriptor_(descriptor) {}

  int descriptor_;
};

// -1 if there is no such file.
int64_t SizeOf(const fs::path& path) {
  std::error_code error;
  return static_cast<int64_t>(fs::file_size(path, error));
}

void Report(const HubOptions& options, const RemoteFile& file, int64_t bytes_done,
            bool waiting = false) {
  if (options.on_progress) options.on_progress({file.name, bytes_done, file.size, waiting});
}

// The lock lasts until the file is closed, so a process that dies leaves none behind. Where the
// file system has no locks, the checksum alone guards the blob.
absl::StatusOr<File> AcquireLock(const fs::path& path, const RemoteFile& file,
                                 const HubOptions& options) {
  while (true) {
    ABSL_ASSIGN_OR_RETURN(File lock, File::Open(path));
    if (flock(lock.descriptor(), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
      Report(options, file, 0, /*waiting=*/true);
      if (flock(lock.descriptor(), LOCK_EX) != 0 && errno == EINTR) continue;
    }
    // Some versions of huggingface_hub delete the file as they release it.
    struct stat state{};
    if (fstat(lock.descriptor(), &state) != 0 || state.st_nlink > 0) return lock;
  }
}

absl::Status CheckSpace(const fs::path& path, const RemoteFile& file, int64_t bytes_needed) {
  std::error_code error;
  const fs::space_info space = fs::space(path, error);
  // Some network file systems report no capacity at all.
  if (error || space.capacity == 0 || std::cmp_less_equal(bytes_needed, space.available)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s needs %.0f MB more, and the disk of %s has %.0f MB left; free some space, or set "
      "HF_HUB_CACHE to another folder",
      file.name, bytes_needed / 1e6, path.parent_path().string(), space.available / 1e6));
}

// Of what is on disk, so that it covers the bytes of earlier tries too.
absl::StatusOr<bool> HasChecksum(const File& partial, const RemoteFile& file) {
  const std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> hash(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  const bool is_git_blob = file.checksum.size() == kSha1Digits;
  CHECK(EVP_DigestInit(hash.get(), is_git_blob ? EVP_sha1() : EVP_sha256()));
  if (is_git_blob) {
    const std::string header = absl::StrCat("blob ", file.size);
    CHECK(EVP_DigestUpdate(hash.get(), header.c_str(), header.size() + 1));
  }
  std::vector<char> buffer(kReadBufferBytes);
  for (int64_t offset = 0;;) {
    const ssize_t count = pread(partial.descriptor(), buffer.data(), buffer.size(), offset);
    if (count < 0) return absl::ErrnoToStatus(errno, absl::StrCat("cannot read back ", file.name));
    if (count == 0) break;
    CHECK(EVP_DigestUpdate(hash.get(), buffer.data(), count));
    offset += count;
  }
  std::array<char, EVP_MAX_MD_SIZE> digest{};
  unsigned size = 0;
  CHECK(EVP_DigestFinal(hash.get(), reinterpret_cast<unsigned char*>(digest.data()), &size));
  return absl::BytesToHexString({digest.data(), size}) == file.checksum;
}

// Extends the file at `path` to its full length, and returns whether its checksum is then right.
absl::StatusOr<bool> Complete(const fs::path& path, const RemoteFile& file, RemoteRepo& remote,
                              const HubOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const File partial, File::Open(path));
  const int64_t kept = SizeOf(path);
  if (kept > file.size) return false;
  ABSL_RETURN_IF_ERROR(CheckSpace(path, file, file.size - kept));
  std::chrono::steady_clock::time_point next_report;
  const auto write = [&](int64_t offset, std::string_view bytes) {
    if (const auto now = std::chrono::steady_clock::now(); now >= next_report) {
      Report(options, file, offset);
      next_report = now + kProgressInterval;
    }
    while (!bytes.empty()) {
      const ssize_t count = pwrite(partial.descriptor(), bytes.data(), bytes.size(), offset);
      if (count < 0) return WriteError(errno, path);
      bytes.remove_prefix(count);
      offset += count;
    }
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(remote.Read(file, kept, write));
  if (fsync(partial.descriptor()) != 0) return WriteError(errno, path);
  return HasChecksum(partial, file);
}

absl::Status FetchBlob(const fs::path& blob, const RemoteFile& file, RemoteRepo& remote,
                       const HubOptions& options) {
  const fs::path partial = blob.string() + ".incomplete";
  // The bytes kept from an earlier run may be the wrong ones, so a mismatch gets one fresh try.
  for (int attempt = 0; attempt < 2; ++attempt) {
    ABSL_ASSIGN_OR_RETURN(const bool intact, Complete(partial, file, remote, options));
    std::error_code error;
    if (intact) {
      fs::rename(partial, blob, error);
      return error ? WriteError(error.value(), blob) : absl::OkStatus();
    }
    fs::remove(partial, error);
  }
  return absl::DataLossError(absl::StrCat(
      file.name, " does not match its checksum; a proxy or mirror may be changing downloads"));
}

}  // namespace

absl::Status Download(const RemoteFile& file, RemoteRepo& remote, const RepoCache& cache,
                      const HubOptions& options) {
  const fs::path destination = cache.Snapshot(file.commit) / file.name;
  if (SizeOf(destination) == file.size) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const File lock, AcquireLock(cache.Lock(file.checksum), file, options));
  if (SizeOf(destination) != file.size) {
    if (const fs::path blob = cache.Blob(file.checksum); SizeOf(blob) != file.size) {
      ABSL_RETURN_IF_ERROR(FetchBlob(blob, file, remote, options));
    }
    ABSL_RETURN_IF_ERROR(cache.Link(file.checksum, file.commit, file.name));
  }
  Report(options, file, file.size);
  return absl::OkStatus();
}

}  // namespace baton::hub
