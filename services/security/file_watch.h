// Reads small files of secrets, and again whenever they change, on a thread of this class.
#pragma once

#include <functional>
#include <memory>
#include <span>
#include <stop_token>
#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace baton {

struct SecretFile {
  std::string flag;
  std::string path;

  // "FLAG PATH: problem". It never quotes the file.
  absl::Status Error(std::string_view problem) const;
};

// The file's lines, without byte-order marks and the white space around each. Empty for no path.
absl::StatusOr<std::string> ReadSecretFile(const SecretFile& file);

class FileWatch {
 public:
  // Gets what ReadSecretFile gives for each file. If it fails, it must have changed nothing.
  using Apply = std::function<absl::Status(std::span<const std::string> texts)>;

  // Calls `apply` once, and fails if that does. A later failure is only logged, so that a botched
  // renewal neither opens nor stops a server.
  static absl::StatusOr<std::unique_ptr<FileWatch>> Start(std::vector<SecretFile> files,
                                                          Apply apply);

 private:
  using Texts = absl::StatusOr<std::vector<std::string>>;

  FileWatch(std::vector<SecretFile> files, Apply apply);

  Texts Read() const;
  void Watch(Texts handled, const std::stop_token& stop) const;

  const std::vector<SecretFile> files_;
  const Apply apply_;
  std::jthread thread_;
};

}  // namespace baton
