#include "services/cli/model_setup.h"

#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <sstream>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "kernels/cuda_loader.h"
#include "proto/text_file.h"
#include "router/text/chat_template.h"
#include "services/cli/console.h"
#include "services/hub/hub.h"
#include "worker/engine/speculative_config.h"

namespace baton {
namespace {

constexpr int64_t kLargeFileBytes = 50'000'000;

std::string FormatDownloadSize(int64_t bytes) {
  if (bytes >= 1'000'000'000) return absl::StrFormat("%.2f GB", bytes / 1e9);
  if (bytes >= 1'000'000) return absl::StrFormat("%.1f MB", bytes / 1e6);
  if (bytes >= 1'000) return absl::StrFormat("%.1f kB", bytes / 1e3);
  return absl::StrCat(bytes, " bytes");
}

// On a terminal, one line per file that is redrawn. Elsewhere, a line of the log for each tenth of
// a large file.
class ProgressDisplay {
 public:
  ~ProgressDisplay() {
    if (line_is_open_) std::cerr << "\n";
  }

  void Show(const DownloadProgress& progress) {
    const bool complete = !progress.waiting && progress.bytes_done >= progress.bytes_total;
    const int64_t percent = complete ? 100 : 100 * progress.bytes_done / (progress.bytes_total + 1);
    const std::string line =
        progress.waiting ? absl::StrCat("Waiting for another process to download ", progress.file)
                         : absl::StrFormat("Downloading %s: %d%% of %s", progress.file, percent,
                                           FormatDownloadSize(progress.bytes_total));
    if (on_terminal_) {
      std::cerr << absl::StrCat("\r", line, "\x1b[K", complete ? "\n" : "");
      line_is_open_ = !complete;
      return;
    }
    if (!complete && !progress.waiting && progress.bytes_total < kLargeFileBytes) return;
    const std::string stage =
        absl::StrCat(progress.file, ":", progress.waiting ? -1 : percent / 10);
    LOG_IF(INFO, std::exchange(last_stage_, stage) != stage) << line;
  }

 private:
  const bool on_terminal_ = isatty(STDERR_FILENO) != 0;
  bool line_is_open_ = false;
  std::string last_stage_;
};

bool HasJinjaTag(std::string_view text) {
  return absl::StrContains(text, "{{") || absl::StrContains(text, "{%");
}

absl::StatusOr<std::string> ReadChatTemplate(const std::string& flag) {
  if (flag.empty() || HasJinjaTag(flag)) return flag;
  ABSL_ASSIGN_OR_RETURN(std::string text, ReadFlagFile("--chat-template", flag));
  if (!HasJinjaTag(text)) {
    return absl::InvalidArgumentError(
        absl::StrCat("--chat-template: ", flag, " holds no Jinja template in UTF-8"));
  }
  return text;
}

// A router only warns of a model's own broken template, since completions still work. The
// operator's is a mistake to point out at once.
absl::Status CheckChatTemplate(const std::string& text) {
  v1::TextAssets assets;
  assets.set_chat_template(text);
  const absl::Status status = ChatTemplate::Create(assets, {}).status();
  if (status.ok()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat("--chat-template: ", status.message()));
}

absl::Status RequireDevice(const EngineOptions& options) {
  if (options.device != DeviceKind::kCuda || options.device_index < CountCudaDevices()) {
    return absl::OkStatus();
  }
  const absl::Status cause = CreateCudaBackend(options.device_index).status();
  return absl::UnavailableError(
      absl::StrCat("--device cuda: ", cause.message(), ". Use --device cpu to run without a GPU."));
}

}  // namespace

absl::StatusOr<std::filesystem::path> FetchModel(const ModelSource& source, Fetch fetch) {
  ProgressDisplay display;
  HubOptions options = HubOptions::FromEnvironment();
  options.revision = source.revision;
  options.weights = fetch != Fetch::kTextFiles;
  options.refresh = fetch == Fetch::kNewest;
  options.on_progress = [&display](const DownloadProgress& progress) { display.Show(progress); };
  return ResolveModel(source.model, options);
}

absl::StatusOr<EngineOptions> ResolveEngineOptions(const ModelOptions& options) {
  EngineOptions engine = options.engine;
  if (engine.served_model_name.empty()) engine.served_model_name = options.source.model;
  ABSL_RETURN_IF_ERROR(RequireUtf8(engine.served_model_name, "--served-model-name"));
  ABSL_ASSIGN_OR_RETURN(engine.chat_template, ReadChatTemplate(options.chat_template));
  ABSL_RETURN_IF_ERROR(CheckChatTemplate(engine.chat_template));
  ABSL_RETURN_IF_ERROR(RequireDevice(engine));
  ABSL_ASSIGN_OR_RETURN(const SpeculativeOptions speculative,
                        ParseSpeculativeConfig(engine.speculative_config));
  const Fetch fetch = engine.load_format == LoadFormat::kDummy ? Fetch::kTextFiles : Fetch::kAll;
  ABSL_ASSIGN_OR_RETURN(engine.model_folder, FetchModel(options.source, fetch));
  if (!speculative.model.empty() && engine.node_rank == 0) {
    const ModelSource draft = {.model = speculative.model, .revision = speculative.revision};
    ABSL_ASSIGN_OR_RETURN(engine.draft_model_folder, FetchModel(draft, fetch),
                          _.SetPrepend() << "the draft model of --speculative-config: ");
  }
  return engine;
}

absl::StatusOr<std::string> ReadFlagFile(std::string_view flag, const std::string& path) {
  const std::ifstream file(path, std::ios::binary);
  if (!file) return absl::ErrnoToStatus(errno, absl::StrCat(flag, ": cannot open ", path));
  if (std::error_code error; std::filesystem::is_directory(path, error)) {
    return absl::InvalidArgumentError(absl::StrCat(flag, ": ", path, " is a folder"));
  }
  std::ostringstream contents;
  contents << file.rdbuf();
  const std::string what = absl::StrCat(flag, ": ", path);
  ABSL_ASSIGN_OR_RETURN(const std::string_view text, TextOfFile(contents.view(), what));
  ABSL_RETURN_IF_ERROR(RequireUtf8(contents.view(), what));
  return std::string(text);
}

}  // namespace baton
