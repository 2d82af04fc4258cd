#include "services/hub/hub.h"

#include <algorithm>
#include <cstdlib>
#include <initializer_list>
#include <iterator>
#include <optional>
#include <set>
#include <system_error>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "proto/json.h"
#include "services/hub/cache.h"
#include "services/hub/download.h"
#include "services/hub/gguf_files.h"
#include "services/hub/remote_repo.h"

namespace baton {
namespace {

namespace fs = std::filesystem;

constexpr const char* kConfig = "config.json";
constexpr const char* kTokenizer = "tokenizer.json";
constexpr const char* kWeights = "model.safetensors";
constexpr const char* kWeightIndex = "model.safetensors.index.json";
constexpr const char* kOptionalFiles[] = {
    "generation_config.json", "tokenizer_config.json", "special_tokens_map.json",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/tool_use.jinja",
    // Where some quantizers describe their work, in place of config.json.
    "quantize_config.json", "quant_config.json", "quantization_config.json",
    "hf_quant_config.json"};
// Without one of these in sight, a model that lacks tokenizer.json would seem to need no tokenizer.
constexpr const char* kOtherTokenizers[] = {"tokenizer.model", "vocab.json", "tekken.json"};

// Where distributions keep them. libcurl knows only the place on the machine that built it.
constexpr const char* kCaBundles[] = {"/etc/ssl/certs/ca-certificates.crt",
                                      "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem",
                                      "/etc/ssl/cert.pem"};

// The first of the variables that is not empty.
std::string Environment(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return value;
  }
  return "";
}

bool EnvironmentSwitch(std::initializer_list<const char*> names) {
  const std::string value = absl::AsciiStrToLower(Environment(names));
  return value == "1" || value == "on" || value == "yes" || value == "true";
}

// No shell expands the "~" in a Dockerfile or a unit file.
fs::path EnvironmentPath(std::initializer_list<const char*> names, const fs::path& fallback) {
  const std::string value = Environment(names);
  if (value.starts_with("~/")) return fs::path(Environment({"HOME"})) / value.substr(2);
  return value.empty() ? fallback : fs::path(value);
}

bool Exists(const fs::path& path) {
  std::error_code error;
  return fs::exists(path, error);
}

struct ModelName {
  std::string repo;
  std::string revision;
  // Of a GGUF model; empty for a folder.
  std::string tag;
};

bool IsRepoName(std::string_view name) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || absl::StrContains("-_./", c);
  };
  // A GGUF file's bare name is a wrong path, and not a model without an owner.
  if (name.ends_with(".gguf") && !absl::StrContains(name, '/')) return false;
  // The cache writes "/" as "--".
  return hub::IsSafeRelativePath(name) && std::ranges::all_of(name, allowed) &&
         std::ranges::count(name, '/') <= 1 && !name.starts_with('.') &&
         !absl::StrContains(name, "--");
}

absl::StatusOr<ModelName> ParseModelName(std::string_view model, std::string revision) {
  if (absl::StrContains(model, "://")) {
    return absl::InvalidArgumentError(
        "the model cannot be a URL; write its name as owner/name, or owner/name:Q4_K_M for a GGUF "
        "file, and set HF_ENDPOINT for a mirror");
  }
  const std::string_view repo = model.substr(0, model.find_first_of("@:"));
  if (!IsRepoName(repo)) {
    return absl::NotFoundError(absl::StrCat("there is no ",
                                            model.ends_with(".gguf") ? "file '" : "folder '", model,
                                            "', and that is not a Hugging Face name (owner/name)"));
  }
  // What follows `mark`, up to the other mark.
  const auto field = [model](char mark, char other) -> std::optional<std::string_view> {
    if (!absl::StrContains(model, mark)) return std::nullopt;
    const std::string_view rest = model.substr(model.find(mark) + 1);
    return rest.substr(0, rest.find(other));
  };
  const std::optional<std::string_view> tag = field(':', '@');
  if (tag.has_value() && tag->empty()) {
    return absl::InvalidArgumentError(absl::StrCat(model, " has no tag after its colon"));
  }
  if (const std::optional<std::string_view> in_name = field('@', ':')) {
    if (!revision.empty() && revision != *in_name) {
      return absl::InvalidArgumentError(absl::StrCat(model, " contradicts revision ", revision));
    }
    revision = *in_name;
  }
  if (revision.empty()) revision = "main";
  if (!hub::IsSafeRelativePath(revision)) {
    return absl::InvalidArgumentError(absl::StrCat("'", revision, "' is not a valid revision"));
  }
  return ModelName{std::string(repo), revision, std::string(tag.value_or(""))};
}

absl::StatusOr<std::set<std::string>> ReadShardNames(const fs::path& index_path) {
  ABSL_ASSIGN_OR_RETURN(const std::string text, hub::ReadFile(index_path));
  ABSL_ASSIGN_OR_RETURN(const Json index, ParseJson(text, index_path.string()));
  const Json* weight_map = FindMember(index, "weight_map");
  if (weight_map == nullptr || !weight_map->is_object()) {
    return absl::InvalidArgumentError(absl::StrCat(index_path.string(), " has no weight_map"));
  }
  std::set<std::string> shards;
  for (const Json& entry : *weight_map) {
    ABSL_ASSIGN_OR_RETURN(const auto written, JsonAs<std::string>(entry, "a shard in weight_map"));
    const std::string_view shard = absl::StripPrefix(written, "./");
    if (!hub::IsSafeRelativePath(shard)) {
      return absl::InvalidArgumentError(
          absl::StrCat(kWeightIndex, " names a file outside the model: ", absl::CHexEscape(shard)));
    }
    shards.emplace(shard);
  }
  return shards;
}

// The only top-level safetensors file, unless it is an adapter or a shard. AutoGPTQ, for one, names
// the weights after its settings.
std::optional<std::string> FindLoneWeights(const std::set<std::string>& files) {
  std::vector<std::string> found;
  std::ranges::copy_if(files, std::back_inserter(found), [](const std::string& file) {
    return file.ends_with(".safetensors") && file != "adapter_model.safetensors" &&
           !file.starts_with('.') && !absl::StrContains(file, '/') && hub::IsSafeRelativePath(file);
  });
  if (found.size() != 1 || absl::StrContains(found[0], "-of-0")) return std::nullopt;
  return found[0];
}

// Whether `files` serve in the transformers layout, which then wins over a GGUF model among them.
bool HasFolderModel(const std::set<std::string>& files, bool weights) {
  return files.contains(kWeights) || files.contains(kWeightIndex) ||
         (files.contains(kConfig) && FindLoneWeights(files).has_value()) ||
         (!weights && files.contains(kTokenizer));
}

// Sees to it that a file is in the snapshot, or returns false if the repository has no such file.
using Provider = absl::FunctionRef<absl::StatusOr<bool>(const std::string& file)>;

// Asks for each file that serving needs. Small files come first, and config.json last of those, so
// a snapshot that an interruption cut short never looks usable.
absl::Status GatherFolder(const std::string& repo, const fs::path& snapshot,
                          const std::set<std::string>& files, bool weights, Provider provide) {
  const auto require = [&](const std::string& file, std::string_view remark) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const bool found, provide(file));
    return found ? absl::OkStatus()
                 : absl::NotFoundError(absl::StrCat(repo, " has no ", file, remark));
  };
  for (const char* file : kOptionalFiles) ABSL_RETURN_IF_ERROR(provide(file).status());
  ABSL_ASSIGN_OR_RETURN(bool has_tokenizer, provide(kTokenizer));
  for (const char* file : kOtherTokenizers) {
    if (has_tokenizer) break;
    ABSL_ASSIGN_OR_RETURN(has_tokenizer, provide(file));
  }
  ABSL_RETURN_IF_ERROR(require(kConfig, ", so it is not a model in the transformers layout"));
  if (!weights) return absl::OkStatus();

  ABSL_ASSIGN_OR_RETURN(const bool is_one_file, provide(kWeights));
  if (is_one_file) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const bool has_index, provide(kWeightIndex));
  if (!has_index) {
    if (const std::optional<std::string> lone = FindLoneWeights(files)) return require(*lone, "");
    return absl::NotFoundError(
        absl::StrCat(repo, " has no ", kWeightIndex, " or ", kWeights, ", nor a GGUF file"));
  }
  ABSL_ASSIGN_OR_RETURN(const auto shards, ReadShardNames(snapshot / kWeightIndex));
  for (const std::string& shard : shards) {
    ABSL_RETURN_IF_ERROR(require(shard, ", which its index names"));
  }
  return absl::OkStatus();
}

// Returns what to load: the snapshot, or the first of the GGUF files that the tag picks from
// `files`.
absl::StatusOr<fs::path> Gather(const ModelName& name, const fs::path& snapshot,
                                const std::set<std::string>& files, bool weights,
                                Provider provide) {
  const std::vector<hub::GgufParts> models = hub::FindGgufModels(files);
  if (name.tag.empty() && (HasFolderModel(files, weights) || models.empty())) {
    ABSL_RETURN_IF_ERROR(GatherFolder(name.repo, snapshot, files, weights, provide));
    return snapshot;
  }
  ABSL_ASSIGN_OR_RETURN(const auto parts, hub::ChooseGgufModel(name.repo, name.tag, models));
  for (const std::string& part : parts) {
    if (!files.contains(part))
      return absl::NotFoundError(absl::StrCat(name.repo, " has no ", part));
  }
  for (const std::string& part : parts) ABSL_RETURN_IF_ERROR(provide(part).status());
  return snapshot / parts.front();
}

absl::StatusOr<fs::path> ResolveLocal(const fs::path& path, bool weights) {
  const std::set<std::string> files = hub::ListFiles(path, /*recursive=*/false);
  if (files.contains(kConfig) && HasFolderModel(files, weights)) return path;
  std::vector<std::string> names;
  for (const hub::GgufParts& model : hub::FindGgufModels(files)) names.push_back(model.front());
  if (names.size() <= 1) return names.empty() ? path : path / names.front();
  return absl::InvalidArgumentError(absl::StrCat(
      path.string(), " holds several GGUF models; name one of ", absl::StrJoin(names, ", ")));
}

// What to make of a file that is not cached, when the cache has no record of whether the hub has
// it.
enum class Unknown { kMayExist, kIsAbsent };

std::optional<fs::path> FindInCache(const ModelName& name, const HubOptions& options,
                                    Unknown unknown) {
  const hub::RepoCache cache(options.cache_dir, name.repo);
  const std::optional<std::string> commit = cache.FindCommit(name.revision);
  if (!commit.has_value()) return std::nullopt;
  const fs::path snapshot = cache.Snapshot(*commit);
  const auto provide = [&](const std::string& file) -> absl::StatusOr<bool> {
    if (Exists(snapshot / file)) return true;
    if (!cache.IsOnHub(*commit, file).value_or(unknown == Unknown::kMayExist)) return false;
    return absl::NotFoundError(file);
  };
  absl::StatusOr<fs::path> found = Gather(
      name, snapshot, hub::ListFiles(snapshot, /*recursive=*/true), options.weights, provide);
  if (!found.ok()) return std::nullopt;
  return *std::move(found);
}

absl::StatusOr<fs::path> Pull(const ModelName& name, const HubOptions& options) {
  const hub::RepoCache cache(options.cache_dir, name.repo);
  hub::RemoteRepo remote(name.repo, options);
  ABSL_ASSIGN_OR_RETURN(const hub::Listing listing, remote.List(name.revision));
  const auto provide = [&](const std::string& file) -> absl::StatusOr<bool> {
    if (!listing.files.contains(file)) {
      // The mark only saves a request next time, and a cache may be read-only.
      cache.MarkAbsent(listing.commit, file).IgnoreError();
      return false;
    }
    ABSL_ASSIGN_OR_RETURN(const hub::RemoteFile description, remote.Describe(listing.commit, file));
    ABSL_RETURN_IF_ERROR(hub::Download(description, remote, cache, options));
    return true;
  };
  ABSL_ASSIGN_OR_RETURN(fs::path path, Gather(name, cache.Snapshot(listing.commit), listing.files,
                                              options.weights, provide));
  // Last, so that the older snapshot stays in use until this one is complete.
  ABSL_RETURN_IF_ERROR(cache.SaveCommit(name.revision, listing.commit));
  return path;
}

// Another program's download may have left no record of which optional files the hub has. Such a
// snapshot serves unless the hub will tell, as it does for huggingface_hub.
absl::StatusOr<fs::path> PullOrKeep(const ModelName& name, HubOptions options) {
  std::optional<fs::path> cached = FindInCache(name, options, Unknown::kIsAbsent);
  if (!cached.has_value()) return Pull(name, options);
  options.longest_pause = {};
  absl::StatusOr<fs::path> pulled = Pull(name, options);
  const absl::Status& status = pulled.status();
  if (!absl::IsUnavailable(status) && !absl::IsPermissionDenied(status) &&
      !absl::IsNotFound(status)) {
    return pulled;
  }
  LOG(WARNING) << "Using the cached " << name.repo << " as it is: " << status.message();
  return *std::move(cached);
}

}  // namespace

HubOptions HubOptions::FromEnvironment() {
  const fs::path caches =
      EnvironmentPath({"XDG_CACHE_HOME"}, EnvironmentPath({"HOME"}, ".") / ".cache");
  const fs::path home = EnvironmentPath({"HF_HOME"}, caches / "huggingface");
  HubOptions options;
  options.cache_dir = EnvironmentPath({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");
  if (const std::string endpoint = Environment({"HF_ENDPOINT"}); !endpoint.empty()) {
    options.endpoint = endpoint;
  }
  std::string token = Environment({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (token.empty()) {
    token = hub::ReadFile(EnvironmentPath({"HF_TOKEN_PATH"}, home / "token")).value_or("");
  }
  options.token = absl::StripAsciiWhitespace(absl::StripPrefix(token, "\xEF\xBB\xBF"));
  if (EnvironmentSwitch({"HF_HUB_DISABLE_IMPLICIT_TOKEN"})) options.token.clear();
  options.offline = EnvironmentSwitch({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  options.ca_bundle = Environment({"SSL_CERT_FILE", "CURL_CA_BUNDLE", "REQUESTS_CA_BUNDLE"});
  for (const char* bundle : kCaBundles) {
    if (options.ca_bundle.empty() && Exists(bundle)) options.ca_bundle = bundle;
  }
  if (int seconds = 0;
      absl::SimpleAtoi(Environment({"HF_HUB_DOWNLOAD_TIMEOUT"}), &seconds) && seconds > 0) {
    options.stall_timeout = std::chrono::seconds(seconds);
  }
  return options;
}

absl::StatusOr<fs::path> ResolveModel(std::string_view model, const HubOptions& options) {
  if (Exists(model)) {
    if (options.revision.empty()) return ResolveLocal(model, options.weights);
    return absl::InvalidArgumentError(
        absl::StrCat(model, " is a local path, so it has no revision ", options.revision));
  }
  ABSL_ASSIGN_OR_RETURN(const ModelName name, ParseModelName(model, options.revision));
  if (options.offline) {
    if (auto cached = FindInCache(name, options, Unknown::kIsAbsent)) return *std::move(cached);
    return absl::NotFoundError(absl::StrCat(model, " is not complete in ",
                                            options.cache_dir.string(),
                                            ", and HF_HUB_OFFLINE forbids downloading it"));
  }
  if (options.refresh) return Pull(name, options);
  if (auto cached = FindInCache(name, options, Unknown::kMayExist)) return *std::move(cached);
  return PullOrKeep(name, options);
}

}  // namespace baton
