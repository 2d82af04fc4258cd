// A model's folder that appears whole or not at all. It is made under another name beside its
// place, gets its config.json last, and is then renamed. For one thread.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "worker/quantize/files.h"

namespace baton {

class OutputFolder {
 public:
  // Refuses a place that holds anything, unless that is another model and `overwrite` is set.
  // Clears away what a killed run left.
  static absl::StatusOr<std::unique_ptr<OutputFolder>> Begin(const std::filesystem::path& place,
                                                             const std::filesystem::path& source,
                                                             bool overwrite);
  // Removes all that was written, unless it was published.
  ~OutputFolder();

  // Where files go meanwhile.
  const std::filesystem::path& path() const { return partial_; }

  // Copies what a model has beside its weights and config.json: tokenizer, templates and licence.
  absl::Status CarryOver(const std::filesystem::path& source) const;
  absl::Status Publish(std::string_view config_json);

 private:
  OutputFolder(std::filesystem::path place, std::filesystem::path partial, OpenFile lock,
               bool overwrite)
      : place_(std::move(place)),
        partial_(std::move(partial)),
        lock_(std::move(lock)),
        overwrite_(overwrite) {}

  const std::filesystem::path place_;
  const std::filesystem::path partial_;
  const OpenFile lock_;
  const bool overwrite_;
  bool published_ = false;
};

}  // namespace baton
