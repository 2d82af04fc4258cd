#include "proto/block_hash.h"

#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/escaping.h"

namespace baton {
namespace {

std::string Hex(const BlockHash& hash) {
  return absl::BytesToHexString(std::string(hash.bytes.begin(), hash.bytes.end()));
}

// The values are Python's hashlib on the bytes that the header describes.
TEST(BlockHashTest, IsTheDocumentedDigest) {
  const BlockHash root = RootHash("org/model", "bfloat16", "salt");
  EXPECT_EQ(Hex(root), "de5eaaa790eabde8f20fa869811dae7a");
  EXPECT_EQ(Hex(ChainHash(root, std::vector{1, 2, 128255})), "4ebdb8c96fd64985750b723f9698ffb6");
}

TEST(BlockHashTest, RootKeepsItsFieldsApart) {
  EXPECT_NE(RootHash("ab", "c", ""), RootHash("a", "bc", ""));
  EXPECT_NE(RootHash("a", "b", ""), RootHash("a", "", "b"));
}

}  // namespace
}  // namespace baton
