#include "worker/checkpoint/safetensors_folder.h"

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "kernels/float16.h"
#include "tests/support/safetensors_file.h"
#include "tests/support/temp_dir.h"

namespace baton {
namespace {

using ::absl_testing::IsOk;
using ::testing::AllOf;
using ::testing::HasSubstr;
using Shape = std::vector<int64_t>;

constexpr std::string_view kSingle = "model.safetensors";
constexpr std::string_view kIndex = "model.safetensors.index.json";

class SafetensorsFolderTest : public testing::Test {
 protected:
  // The last element of a tensor.
  float Read(std::string_view name, const Shape& shape) {
    const auto checkpoint = SafetensorsFolder::Open(dir_.path()).value();
    const TensorView tensor = checkpoint.Get(name, shape).value();
    int64_t count = 1;
    for (const int64_t extent : shape) count *= extent;
    return LoadElement(tensor.data, tensor.dtype, count - 1);
  }

  std::string OpenError() {
    return std::string(SafetensorsFolder::Open(dir_.path()).status().message());
  }

  TempDir dir_;
};

TEST_F(SafetensorsFolderTest, ReadsEachFloatTypeAtAnyAlignment) {
  dir_.Write(kSingle, SafetensorsFile({{"half", {3}, DType::kF16, 0.5},
                                       {"single", {2, 3}, DType::kF32, 0.1F},
                                       {"empty", {0, 4}},
                                       {"brain", {1}, DType::kBF16, -3}}));
  EXPECT_EQ(Read("half", {3}), 0.5);
  EXPECT_EQ(Read("single", {2, 3}), 0.1F);
  EXPECT_EQ(Read("brain", {1}), -3);
}

TEST_F(SafetensorsFolderTest, ASampleCoversEveryTensorButNotTheirOrder) {
  const auto sample = [&](const std::vector<TestTensor>& tensors) {
    dir_.Write(kSingle, SafetensorsFile(tensors));
    return SafetensorsFolder::Open(dir_.path())->Sample();
  };
  const std::string original = sample({{"a", {3}}, {"b", {300, 200}}});
  EXPECT_LT(original.size(), 5000);
  EXPECT_EQ(sample({{"b", {300, 200}}, {"a", {3}}}), original);
  EXPECT_NE(sample({{"a", {3}}, {"c", {300, 200}}}), original);
  EXPECT_NE(sample({{"a", {3}}, {"b", {200, 300}}}), original);
  EXPECT_NE(sample({{"a", {3}, DType::kF32, 2}, {"b", {300, 200}}}), original);
  EXPECT_NE(sample({{"a", {3}}, {"b", {300, 200}, DType::kF32, 2}}), original);
}

TEST_F(SafetensorsFolderTest, NamesATensorThatIsMissingOrMisshapen) {
  dir_.Write(kSingle, SafetensorsFile({{"a", {2, 3}}}));
  const auto checkpoint = SafetensorsFolder::Open(dir_.path()).value();
  EXPECT_TRUE(checkpoint.Contains("a"));
  EXPECT_FALSE(checkpoint.Contains("b"));
  EXPECT_THAT(checkpoint.Get("b", Shape{1}).status().message(), HasSubstr("no tensor b"));
  EXPECT_THAT(checkpoint.Get("a", Shape{3, 2}).status().message(),
              HasSubstr("tensor a has shape [2, 3], but config.json calls for [3, 2]"));
}

TEST_F(SafetensorsFolderTest, OtherTypesMatterOnlyWhenRead) {
  const std::string_view header = R"({"ids": {"dtype": "I64", "shape": [], "data_offsets": [1, 9]},
      "packed": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}   )";
  dir_.Write(kSingle, RawSafetensorsFile(header, "123456789"));
  const auto checkpoint = SafetensorsFolder::Open(dir_.path());
  ASSERT_THAT(checkpoint, IsOk());
  EXPECT_THAT(checkpoint->Get("ids", Shape{}).status().message(), HasSubstr("ids has type I64"));
}

TEST_F(SafetensorsFolderTest, RefusesEveryTruncation) {
  const std::string file = SafetensorsFile({{"a", {2}}, {"b", {3}}});
  for (size_t size = 0; size < file.size(); ++size) {
    dir_.Write(kSingle, file.substr(0, size));
    EXPECT_THAT(OpenError(), HasSubstr("model.safetensors is truncated")) << size;
  }
}

TEST_F(SafetensorsFolderTest, RefusesBadEntries) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"(7)", "tensor a has no dtype"},
      {R"({"dtype": "F32", "data_offsets": [0, 8]})", "tensor a: shape must be a list"},
      {R"({"dtype": "F32", "shape": [-2, -1], "data_offsets": [0, 8]})", "must not be negative"},
      {R"({"dtype": "F32", "shape": [2.5], "data_offsets": [0, 8]})", "must be an integer"},
      {R"({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]})", "which is not F32 [3]"},
      // Four times this wraps around to 8.
      {R"({"dtype": "F32", "shape": [4611686018427387906], "data_offsets": [0, 8]})", "is not F32"},
      {R"({"dtype": "F32", "shape": [2], "data_offsets": [8, 0]})", "[begin, end]"},
      {R"({"dtype": "F32", "shape": [2], "data_offsets": [8]})", "[begin, end]"},
      {R"({"dtype": "F32", "shape": [2], "data_offsets": [4, 12]})", "truncated: tensor a"},
      {R"({"dtype": "F32", "shape": [1], "data_offsets": [4, 8]})", "gap or an overlap"},
      {R"({"dtype": "F32", "shape": [1], "data_offsets": [0, 4]})", "4 bytes after its last"},
      {R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]},
          "b": {"dtype": "F32", "shape": [1], "data_offsets": [4, 8]})",
       "overlap before tensor b"},
  };
  for (const auto& [entry, error] : cases) {
    dir_.Write(kSingle, RawSafetensorsFile(absl::StrCat(R"({"a": )", entry, "}"), "12345678"));
    EXPECT_THAT(OpenError(), AllOf(HasSubstr("model.safetensors"), HasSubstr(error))) << entry;
  }
}

TEST_F(SafetensorsFolderTest, SaysWhatAFileIsInstead) {
  const std::pair<std::string, std::string_view> cases[] = {
      {"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"},
      {"<!DOCTYPE html><title>401</title>", "is not a safetensors file"},
      {std::string(64, '\0'), "is not a safetensors file"},
      {RawSafetensorsFile("{", ""), "is not valid JSON"},
      {RawSafetensorsFile("[]", ""), "not a JSON object"},
  };
  for (const auto& [contents, error] : cases) {
    dir_.Write(kSingle, contents);
    EXPECT_THAT(OpenError(), AllOf(HasSubstr("model.safetensors"), HasSubstr(error)));
  }
}

TEST_F(SafetensorsFolderTest, SaysWhatAFolderHasInstead) {
  EXPECT_THAT(OpenError(), HasSubstr("has neither model.safetensors nor"));
  const std::filesystem::path pickle = dir_.Write("pytorch_model.bin", "");
  EXPECT_THAT(OpenError(), HasSubstr("convert pytorch_model.bin to safetensors"));
  dir_.Write("model-00001-of-00002.safetensors", "");
  EXPECT_THAT(OpenError(), HasSubstr("index.json, so model-00001-of-00002.safetensors cannot"));
  std::filesystem::create_directory(dir_.path() / kSingle);
  EXPECT_THAT(OpenError(), HasSubstr("is not a regular file"));

  EXPECT_THAT(SafetensorsFolder::Open(pickle).status().message(), HasSubstr("is not a folder"));
  EXPECT_TRUE(absl::IsNotFound(SafetensorsFolder::Open(dir_.path() / "absent").status()));
}

TEST_F(SafetensorsFolderTest, ALoneFileMayHaveAnyNameButAnAdapters) {
  dir_.Write("adapter_model.safetensors", SafetensorsFile({{"a", {1}, DType::kF32, 1}}));
  EXPECT_THAT(OpenError(), HasSubstr("so adapter_model.safetensors cannot be used"));
  dir_.Write("gptq_model-4bit-128g.safetensors", SafetensorsFile({{"a", {1}, DType::kF32, 2}}));
  dir_.Write("._gptq_model-4bit-128g.safetensors", "what macOS leaves");
  EXPECT_EQ(Read("a", {1}), 2);
  dir_.Write("gptq_model-8bit-128g.safetensors", SafetensorsFile({{"a", {1}, DType::kF32, 3}}));
  EXPECT_THAT(OpenError(), HasSubstr("has neither model.safetensors nor"));
}

TEST_F(SafetensorsFolderTest, FollowsLinksAndReportsDanglingOnes) {
  std::filesystem::create_symlink("blobs/a b", dir_.path() / kSingle);
  EXPECT_THAT(OpenError(), AllOf(HasSubstr("cannot read"), HasSubstr("model.safetensors")));
  dir_.Write("blobs/a b", SafetensorsFile({{"a", {1}, DType::kF32, 4}}));
  EXPECT_EQ(Read("a", {1}), 4);
}

TEST_F(SafetensorsFolderTest, TakesEachTensorFromTheShardThatTheIndexNames) {
  dir_.Write(kIndex, R"({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}})");
  for (const int shard : {1, 2}) {
    const std::string name = absl::StrCat(shard, ".safetensors");
    EXPECT_THAT(OpenError(), AllOf(HasSubstr("cannot read"), HasSubstr(name)));
    const auto value = static_cast<float>(shard);
    dir_.Write(name,
               SafetensorsFile({{"a", {1}, DType::kF32, value}, {"b", {1}, DType::kF32, value}}));
  }
  EXPECT_EQ(Read("a", {1}), 1);
  EXPECT_EQ(Read("b", {1}), 2);
}

TEST_F(SafetensorsFolderTest, RefusesABadIndex) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {R"({"metadata": {}})", "has no weight_map"},
      {R"({"weight_map": {"a": 1}})", "the shard of a must be a string"},
      {R"({"weight_map": {"a": ""}})", "inside the folder"},
      {R"({"weight_map": {"a": "/a.safetensors"}})", "inside the folder"},
      {R"({"weight_map": {"a": "x/../../a.safetensors"}})", "inside the folder"},
  };
  for (const auto& [index, error] : cases) {
    dir_.Write(kIndex, index);
    EXPECT_THAT(OpenError(), AllOf(HasSubstr(kIndex), HasSubstr(error)));
  }
}

int64_t AnonymousKilobytes() {
  std::ifstream status("/proc/self/smaps");
  int64_t total = 0;
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("Anonymous:")) total += std::stoll(line.substr(line.find(':') + 1));
  }
  return total;
}

TEST_F(SafetensorsFolderTest, ReadingTakesNoAnonymousMemory) {
  constexpr int64_t kCount = 1 << 24;
  const std::string header = absl::StrCat(R"({"a": {"dtype": "F32", "shape": [)", kCount,
                                          R"(], "data_offsets": [0, )", 4 * kCount, "]}}");
  const std::filesystem::path path = dir_.Write(kSingle, RawSafetensorsFile(header, ""));
  std::filesystem::resize_file(path, std::filesystem::file_size(path) + 4 * kCount);

  const int64_t before = AnonymousKilobytes();
  ASSERT_GT(before, 0);
  const auto checkpoint = SafetensorsFolder::Open(dir_.path()).value();
  const TensorView tensor = checkpoint.Get("a", Shape{kCount}).value();
  float sum = 0;
  for (int64_t i = 0; i < kCount; i += 1024) sum += LoadElement(tensor.data, tensor.dtype, i);
  EXPECT_EQ(sum, 0);
  EXPECT_LT(AnonymousKilobytes() - before, 4096);
}

}  // namespace
}  // namespace baton
