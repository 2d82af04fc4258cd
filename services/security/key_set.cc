#include "services/security/key_set.h"

#include <openssl/crypto.h>
#include <openssl/rand.h>
#include <openssl/sha.h>

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace baton {
namespace {

// gRPC servers may refuse headers beyond 8 KiB.
constexpr size_t kMaxKeyBytes = 4096;

SecretFile FileOf(const KeyOptions& options) { return {options.flag + "-file", options.file}; }

// Empty if there is none. A key has to fit in a header of either protocol.
std::string_view FindProblem(std::string_view key) {
  if (key.size() > kMaxKeyBytes) return "a key has at most 4096 characters";
  if (!std::ranges::all_of(key, absl::ascii_isgraph) || absl::StrContains(key, ',')) {
    return "a key is printable ASCII, without spaces or commas";
  }
  return "";
}

absl::Status AddTypedKeys(const std::string& flag, std::string_view value,
                          std::vector<std::string>& keys) {
  const std::vector<std::string_view> parts =
      absl::StrSplit(value, absl::ByAnyChar(",\r\n"), absl::SkipWhitespace());
  if (parts.empty()) return absl::InvalidArgumentError(flag + " is empty");
  for (const std::string_view part : parts) {
    const std::string_view key = absl::StripAsciiWhitespace(part);
    if (const std::string_view problem = FindProblem(key); !problem.empty()) {
      return absl::InvalidArgumentError(absl::StrCat(flag, ": ", problem));
    }
    keys.emplace_back(key);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ParseKeys(const KeyOptions& options,
                                                   std::string_view file_text) {
  std::vector<std::string> keys;
  for (const std::string& value : options.values) {
    ABSL_RETURN_IF_ERROR(AddTypedKeys(options.flag, value, keys));
  }
  if (options.file.empty()) return keys;

  const size_t num_typed = keys.size();
  int number = 0;
  for (const std::string_view line : absl::StrSplit(file_text, '\n')) {
    ++number;
    if (line.empty() || line.starts_with('#')) continue;
    if (const std::string_view problem = FindProblem(line); !problem.empty()) {
      return FileOf(options).Error(absl::StrCat("line ", number, ": ", problem));
    }
    keys.emplace_back(line);
  }
  if (keys.size() == num_typed) return FileOf(options).Error("it holds no key");
  return keys;
}

}  // namespace

std::string MakeRandomKey() {
  std::string bytes(32, '\0');
  CHECK_EQ(RAND_priv_bytes(reinterpret_cast<unsigned char*>(bytes.data()), bytes.size()), 1);
  return absl::BytesToHexString(bytes);
}

absl::StatusOr<std::unique_ptr<KeySet>> KeySet::Load(const KeyOptions& options) {
  std::unique_ptr<KeySet> self(new KeySet);
  const auto apply = [&set = *self, options](std::span<const std::string> texts) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const std::vector<std::string> keys, ParseKeys(options, texts[0]));
    if (!keys.empty()) set.Replace(keys);
    return absl::OkStatus();
  };
  ABSL_ASSIGN_OR_RETURN(self->watch_, FileWatch::Start({FileOf(options)}, apply));
  return self;
}

bool KeySet::empty() const {
  const std::lock_guard lock(mutex_);
  return digests_.empty();
}

bool KeySet::Contains(std::string_view candidate) const {
  const Digest digest = DigestOf(candidate);
  const std::lock_guard lock(mutex_);
  bool found = false;
  for (const Digest& known : digests_) {
    found |= CRYPTO_memcmp(known.data(), digest.data(), digest.size()) == 0;
  }
  return found;
}

std::string KeySet::first() const {
  const std::lock_guard lock(mutex_);
  return keys_.empty() ? "" : keys_.front();
}

std::vector<std::string> KeySet::all() const {
  const std::lock_guard lock(mutex_);
  return keys_;
}

KeySet::Digest KeySet::DigestOf(std::string_view key) {
  Digest digest{};
  CHECK(SHA256(reinterpret_cast<const unsigned char*>(key.data()), key.size(), digest.data()));
  return digest;
}

void KeySet::Replace(const std::vector<std::string>& keys) {
  std::vector<Digest> digests(keys.size());
  std::ranges::transform(keys, digests.begin(), DigestOf);
  const std::lock_guard lock(mutex_);
  keys_ = keys;
  digests_ = std::move(digests);
}

}  // namespace baton
