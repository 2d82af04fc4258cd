#include "proto/block_hash.h"

#include <openssl/evp.h>

#include <algorithm>
#include <bit>
#include <cstddef>
#include <memory>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace baton {
namespace {

static_assert(std::endian::native == std::endian::little, "integers are digested as they lie");

class Digest {
 public:
  // `domain` keeps a root from ever being equal to a block.
  explicit Digest(char domain) {
    // Looking the algorithm up costs more than hashing a block.
    static const EVP_MD* const sha256 = EVP_MD_fetch(nullptr, "SHA256", nullptr);
    CHECK(context_ != nullptr && EVP_DigestInit_ex(context_.get(), sha256, nullptr) == 1);
    Add(&domain, sizeof(domain));
  }

  void Add(const void* data, size_t bytes) {
    CHECK_EQ(EVP_DigestUpdate(context_.get(), data, bytes), 1);
  }

  BlockHash Finish() {
    std::array<uint8_t, EVP_MAX_MD_SIZE> digest;
    CHECK_EQ(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr), 1);
    BlockHash hash;
    std::copy_n(digest.begin(), hash.bytes.size(), hash.bytes.begin());
    return hash;
  }

 private:
  std::unique_ptr<EVP_MD_CTX, void (*)(EVP_MD_CTX*)> context_{EVP_MD_CTX_new(), EVP_MD_CTX_free};
};

}  // namespace

BlockHash RootHash(std::string_view model, std::string_view kv_dtype, std::string_view cache_salt,
                   std::string_view adapter_digest) {
  Digest digest('R');
  const std::array fields = {model, kv_dtype, cache_salt, adapter_digest};
  for (const std::string_view field : std::span(fields).first(adapter_digest.empty() ? 3 : 4)) {
    const uint64_t length = field.size();
    digest.Add(&length, sizeof(length));
    digest.Add(field.data(), field.size());
  }
  return digest.Finish();
}

BlockHash ChainHash(const BlockHash& parent, std::span<const int32_t> tokens) {
  Digest digest('B');
  digest.Add(parent.bytes.data(), parent.bytes.size());
  digest.Add(tokens.data(), tokens.size_bytes());
  return digest.Finish();
}

BlockHash ContentHash(std::string_view bytes) {
  Digest digest('C');
  digest.Add(bytes.data(), bytes.size());
  return digest.Finish();
}

std::string ToHex(const BlockHash& hash) {
  return absl::BytesToHexString({reinterpret_cast<const char*>(hash.bytes.data()), sizeof(hash)});
}

}  // namespace baton
