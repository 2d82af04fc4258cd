// Turns the MODEL of a command line into a local folder or GGUF file, downloading it from the
// Hugging Face Hub if need be. The cache is the one that huggingface_hub uses, and each reads what
// the other wrote.
//
// Calls block; any number of threads and processes may resolve at once, even the same model.
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace baton {

struct DownloadProgress {
  // The file's name in the repository.
  std::string_view file;
  // Counts the bytes kept from an interrupted download too.
  int64_t bytes_done = 0;
  int64_t bytes_total = 0;
  // Another process is downloading this file, and this one waits for it.
  bool waiting = false;
};

struct HubOptions {
  // Fills the first six fields as huggingface_hub does, from HF_HUB_CACHE, HF_HOME,
  // XDG_CACHE_HOME, HOME, HF_ENDPOINT, HF_TOKEN (else the token file),
  // HF_HUB_DISABLE_IMPLICIT_TOKEN, HF_HUB_OFFLINE, SSL_CERT_FILE (else CURL_CA_BUNDLE or
  // REQUESTS_CA_BUNDLE) and HF_HUB_DOWNLOAD_TIMEOUT.
  static HubOptions FromEnvironment();

  std::filesystem::path cache_dir;
  std::string endpoint = "https://huggingface.co";
  // Sent to `endpoint` alone.
  std::string token;
  // Never uses the network.
  bool offline = false;
  // Trusted certificates; empty for the system's.
  std::string ca_bundle;
  // A connection that brings nothing for this long has failed.
  std::chrono::seconds stall_timeout{60};

  // A branch, tag or commit. Empty means the one in "owner/name@revision", or else "main".
  std::string revision;
  // False fetches only the configuration, tokenizer and template files, or the GGUF that has them.
  bool weights = true;
  // Asks the hub for the revision's newest commit even if the cache could serve, as `pull` does.
  bool refresh = false;

  // Attempts in a row that may fail without progress. The pause between them doubles each time.
  int max_attempts = 5;
  std::chrono::milliseconds first_retry_delay{500};
  // A server that asks for a longer pause gets no other try. The hub counts requests in windows of
  // five minutes.
  std::chrono::seconds longest_pause{310};

  // Called on the caller's thread, a few times a second for each file that is not in the cache, and
  // once with bytes_done == bytes_total when that file is complete.
  std::function<void(const DownloadProgress&)> on_progress;
};

// `model` is a path that exists, or a name on the hub: "owner/name", with ":tag" to pick a GGUF
// model and "@revision" in either order. A path is returned as it is, but for a folder without
// both config.json and safetensors, which stands for its one GGUF model. A name whose files are all
// cached is resolved without the network. So is one that may lack only optional files, if the hub
// is out of reach or refuses.
//
// NOT_FOUND is an unknown model, revision or folder; PERMISSION_DENIED a gated model or a refused
// token; RESOURCE_EXHAUSTED a full disk; UNAVAILABLE a hub out of reach; DATA_LOSS a wrong
// checksum.
absl::StatusOr<std::filesystem::path> ResolveModel(std::string_view model,
                                                   const HubOptions& options);

}  // namespace baton
