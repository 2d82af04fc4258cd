// The keys behind one flag and its file. Safe from any thread.
#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "services/security/file_watch.h"
#include "services/security/options.h"

namespace baton {

// 256 random bits, in hexadecimal.
std::string MakeRandomKey();

class KeySet {
 public:
  // Follows changes of the file. A set that has keys never becomes empty.
  static absl::StatusOr<std::unique_ptr<KeySet>> Load(const KeyOptions& options);

  bool empty() const;
  // Its time depends on neither the keys nor how much of one `candidate` has right.
  bool Contains(std::string_view candidate) const;
  // What a client presents. Empty if the set is.
  std::string first() const;
  // The flag's keys and then the file's.
  std::vector<std::string> all() const;

 private:
  using Digest = std::array<unsigned char, 32>;

  KeySet() = default;

  static Digest DigestOf(std::string_view key);
  void Replace(const std::vector<std::string>& keys);

  mutable std::mutex mutex_;
  std::vector<std::string> keys_;
  // Digests are compared, since they are all of one length.
  std::vector<Digest> digests_;
  std::unique_ptr<FileWatch> watch_;
};

}  // namespace baton
