#include "worker/quantize/output_folder.h"

#include <sys/stat.h>

#include <algorithm>
#include <string>
#include <system_error>
#include <vector>

#include "absl/log/log.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "worker/checkpoint/files.h"

namespace baton {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kTemplatesFolder = "additional_chat_templates";

absl::Status Failure(const std::error_code& error, std::string_view verb, const fs::path& path) {
  if (!error) return absl::OkStatus();
  return absl::ErrnoToStatus(error.value(), absl::StrCat("cannot ", verb, " ", path.string()));
}

absl::StatusOr<std::vector<fs::directory_entry>> List(const fs::path& folder) {
  std::vector<fs::directory_entry> entries;
  std::error_code error;
  for (fs::directory_iterator it(folder, error), end; !error && it != end; it.increment(error)) {
    entries.push_back(*it);
  }
  ABSL_RETURN_IF_ERROR(Failure(error, "read", folder));
  return entries;
}

bool IsInside(const fs::path& path, const fs::path& folder) {
  return std::ranges::mismatch(folder, path).in1 == folder.end();
}

bool IsMountPoint(const fs::path& folder) {
  struct stat own = {};
  struct stat parent = {};
  return stat(folder.c_str(), &own) == 0 && stat(folder.parent_path().c_str(), &parent) == 0 &&
         own.st_dev != parent.st_dev;
}

absl::Status CheckPlace(const fs::path& place, const fs::path& source, bool overwrite) {
  if (!EntryExists(place)) return absl::OkStatus();
  const auto refuse = [&place](std::string_view problem) {
    return absl::AlreadyExistsError(absl::StrCat(place.string(), " ", problem));
  };
  std::error_code error;
  if (!fs::is_directory(place, error)) return refuse("exists, and is not a folder");
  if (IsInside(fs::weakly_canonical(source, error), place)) {
    return refuse("holds the model that is to be quantized; name another folder");
  }
  if (IsMountPoint(place) || fs::equivalent(place, ".", error)) {
    return refuse("is a mount point or the current folder; name a new folder inside it");
  }
  ABSL_ASSIGN_OR_RETURN(const auto entries, List(place));
  if (entries.empty()) return absl::OkStatus();
  if (!overwrite) return refuse("exists; name another folder, or pass --overwrite to replace it");
  const auto is_weights = [](const fs::path& path) { return path.extension() == ".safetensors"; };
  if (!EntryExists(place / "config.json") || std::ranges::none_of(entries, is_weights)) {
    return refuse("holds no model, so --overwrite does not replace it");
  }
  return absl::OkStatus();
}

bool IsCarriedOver(const fs::path& file) {
  const std::string name = absl::AsciiStrToLower(file.filename().string());
  if (name.ends_with("quantization_config.json") || name == "config.json" ||
      name.ends_with(".index.json"))
    return false;
  const auto ends_with = [&name](std::string_view end) { return name.ends_with(end); };
  constexpr std::string_view kEnds[] = {".json", ".jinja", ".txt", ".model", ".tiktoken", ".py"};
  return std::ranges::any_of(kEnds, ends_with) || name.starts_with("licen") ||
         name.starts_with("notice") || name.starts_with("tokenizer.model");
}

absl::Status CopyFiles(const fs::path& from, const fs::path& to) {
  ABSL_ASSIGN_OR_RETURN(const auto entries, List(from));
  for (const fs::directory_entry& entry : entries) {
    if (std::error_code error; entry.is_directory(error) || !IsCarriedOver(entry)) continue;
    ABSL_ASSIGN_OR_RETURN(const MappedFile file, MappedFile::Open(entry));
    ABSL_RETURN_IF_ERROR(WriteNewFile(to / entry.path().filename(), file.contents()));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<OutputFolder>> OutputFolder::Begin(const fs::path& place,
                                                                  const fs::path& source,
                                                                  bool overwrite) {
  std::error_code error;
  fs::path resolved = fs::weakly_canonical(fs::absolute(place, error), error);
  ABSL_RETURN_IF_ERROR(Failure(error, "write", place));
  if (!resolved.has_filename()) resolved = resolved.parent_path();
  ABSL_RETURN_IF_ERROR(CheckPlace(resolved, source, overwrite));

  const fs::path partial = resolved.string() + ".baton-partial";
  fs::create_directories(partial, error);
  ABSL_RETURN_IF_ERROR(Failure(error, "write", place));
  ABSL_ASSIGN_OR_RETURN(OpenFile lock, OpenFile::Folder(partial));
  if (!lock.TryLock()) {
    return absl::AlreadyExistsError(absl::StrCat("another process is writing ", place.string()));
  }
  ABSL_ASSIGN_OR_RETURN(const auto leftovers, List(partial));
  for (const fs::directory_entry& entry : leftovers) {
    fs::remove_all(entry, error);
    ABSL_RETURN_IF_ERROR(Failure(error, "remove", entry));
  }
  return absl::WrapUnique(new OutputFolder(resolved, partial, std::move(lock), overwrite));
}

OutputFolder::~OutputFolder() {
  if (std::error_code error; !published_) fs::remove_all(partial_, error);
}

absl::Status OutputFolder::CarryOver(const fs::path& source) const {
  ABSL_RETURN_IF_ERROR(CopyFiles(source, partial_));
  std::error_code error;
  if (!fs::is_directory(source / kTemplatesFolder, error)) return absl::OkStatus();
  fs::create_directory(partial_ / kTemplatesFolder, error);
  ABSL_RETURN_IF_ERROR(Failure(error, "write", partial_ / kTemplatesFolder));
  return CopyFiles(source / kTemplatesFolder, partial_ / kTemplatesFolder);
}

absl::Status OutputFolder::Publish(std::string_view config_json) {
  ABSL_RETURN_IF_ERROR(WriteNewFile(partial_ / "config.json", config_json));
  ABSL_RETURN_IF_ERROR(lock_.Sync());
  // A rename replaces only an empty folder, so whatever has appeared there meanwhile is safe.
  std::error_code error;
  const fs::path replaced = place_.string() + ".baton-replaced";
  const bool replaces = overwrite_ && EntryExists(place_ / "config.json");
  if (replaces) fs::rename(place_, replaced, error);
  ABSL_RETURN_IF_ERROR(Failure(error, "write", replaced));
  fs::rename(partial_, place_, error);
  if (std::error_code ignored; error && replaces) fs::rename(replaced, place_, ignored);
  ABSL_RETURN_IF_ERROR(Failure(error, "write", place_));
  published_ = true;
  if (replaces) fs::remove_all(replaced, error);
  LOG_IF(WARNING, error) << "The old model is left in " << replaced << ": " << error.message();
  return absl::OkStatus();
}

}  // namespace baton
