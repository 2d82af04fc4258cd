#include "tests/support/temp_dir.h"

#include <cstdlib>
#include <fstream>
#include <string>

#include "absl/log/check.h"

namespace baton {

TempDir::TempDir() {
  std::string pattern = std::filesystem::temp_directory_path() / "baton-test-XXXXXX";
  PCHECK(mkdtemp(pattern.data()) != nullptr);
  path_ = pattern;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::filesystem::path TempDir::Write(const std::filesystem::path& name,
                                     std::string_view contents) const {
  std::filesystem::path file = path_ / name;
  std::filesystem::create_directories(file.parent_path());
  std::ofstream stream(file, std::ios::binary);
  stream << contents;
  CHECK(stream.flush()) << "cannot write " << file;
  return file;
}

}  // namespace baton
