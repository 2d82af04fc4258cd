#include "services/cli/quantize.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "proto/json.h"
#include "services/cli/console.h"
#include "services/cli/model_setup.h"
#include "services/cli/text_input.h"
#include "worker/engine/memory_plan.h"
#include "worker/model/model_spec.h"
#include "worker/quantize/quantize.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kDefaultNumSamples = 128;
constexpr int kLeastSampleTokens = 16;

// In the order of ScaleRule.
constexpr std::string_view kScaleRules[] = {"mse", "mae", "abs_max", "static_6", "static_4"};

// A signal handler can reach nothing but globals.
std::atomic<bool> interrupted = false;

// The work then ends at its next check, and removes its files.
void CatchSignals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // One that is ignored, as under nohup, stays so.
    if (std::signal(signal, [](int) { interrupted = true; }) == SIG_IGN)
      std::signal(signal, SIG_IGN);
  }
  // A limit on the size of files then fails a write, as a full disk does.
  std::signal(SIGXFSZ, SIG_IGN);
}

absl::Status CheckFlags(const QuantizeCommand& command, const Method& method) {
  const bool calibrates = method.algorithm != Algorithm::kNearest;
  if (calibrates && command.text.empty()) {
    return absl::InvalidArgumentError(absl::StrCat(
        "--method ", method.name, " needs --text FILE, a sample of what the model will read"));
  }
  // One command line can then try every method.
  LOG_IF(WARNING, !calibrates && (!command.text.empty() || command.num_samples || command.ctx_size))
      << "--method " << method.name << " reads no text";
  const auto refuse = [&method](std::string_view flag) {
    return absl::InvalidArgumentError(
        absl::StrCat(flag, " does not apply to --method ", method.name));
  };
  if (command.group_size && !method.has_integers()) return refuse("--group-size");
  if (command.group_size.value_or(0) % 32 != 0) {
    return absl::InvalidArgumentError("--group-size must be a multiple of 32");
  }
  if (command.damping && method.algorithm != Algorithm::kE8p) return refuse("--damping");
  if (!command.scale_rule.empty() && method.format != NumberFormat::kNvfp4) {
    return refuse("--scale-rule");
  }
  return absl::OkStatus();
}

// The samples are spread evenly over the text, and each starts as a text does.
absl::StatusOr<CalibrationText> TakeSamples(const QuantizeCommand& command, std::string_view text,
                                            const std::filesystem::path& model) {
  ABSL_ASSIGN_OR_RETURN(const ModelSpec spec, ReadModelSpec(model));
  ABSL_ASSIGN_OR_RETURN(const TokenizedText input, TokenizeText(model, spec.vocab_size, text));
  ABSL_ASSIGN_OR_RETURN(const int length,
                        ChooseChunkSize(command.ctx_size, kLeastSampleTokens, spec.max_context,
                                        command.text, std::ssize(input.tokens)));
  const int64_t available = std::ssize(input.tokens) / length;
  const int64_t wanted = command.num_samples.value_or(kDefaultNumSamples);
  const int64_t count = std::min(wanted, available);
  LOG_IF(WARNING, count < wanted) << command.text << " holds only " << count << " of the " << wanted
                                  << " samples that are wanted";
  LOG(INFO) << "Calibrating on " << count << " x " << length << " tokens";
  CalibrationText samples = {.length = length};
  for (int64_t i = 0; i < count; ++i) {
    const auto first = input.tokens.begin() + i * available / count * length;
    samples.tokens.push_back(input.bos_token.value_or(*first));
    samples.tokens.insert(samples.tokens.end(), first + 1, first + length);
  }
  return samples;
}

double SecondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

std::string FormatSeconds(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole < 100) return absl::StrCat(whole, " s");
  if (whole < 6000) return absl::StrCat(whole / 60, " min ", whole % 60, " s");
  return absl::StrCat(whole / 3600, " h ", whole / 60 % 60, " min");
}

class ProgressLog {
 public:
  absl::Status operator()(int num_done, int num_layers) {
    if (interrupted) return absl::CancelledError("interrupted; nothing was written");
    if (!start_) start_ = Clock::now();
    if (num_done > std::exchange(num_shown_, num_done)) {
      const double left = SecondsSince(*start_) / num_done * (num_layers - num_done);
      LOG(INFO) << "Layer " << num_done << " of " << num_layers << " is done; about "
                << FormatSeconds(left) << " left";
    }
    return absl::OkStatus();
  }

 private:
  std::optional<Clock::time_point> start_;
  int num_shown_ = 0;
};

double BitsPerWeight(const LayerReport& layer) { return 8.0 * layer.bytes / layer.num_weights; }

std::string AsJson(const QuantizeCommand& command, const QuantizeReport& report, double seconds) {
  Json layers = Json::array();
  for (const LayerReport& layer : report.layers) {
    layers.push_back({{"source_bytes", layer.source_bytes},
                      {"bytes", layer.bytes},
                      {"bits_per_weight", BitsPerWeight(layer)},
                      {"weight_error", layer.weight_error},
                      {"output_error", layer.output_error ? Json(*layer.output_error) : Json()}});
  }
  return DumpJson({{"method", command.method},
                   {"group_size", report.group_size > 0 ? Json(report.group_size) : Json()},
                   {"source_bytes", report.source_bytes},
                   {"bytes", report.bytes},
                   {"seconds", seconds},
                   {"layers", layers}}) +
         "\n";
}

std::string AsText(const QuantizeCommand& command, const QuantizeReport& report, double seconds) {
  std::string text = absl::StrCat("Layer      Before       After   Bits  Weight error",
                                  report.layers[0].output_error ? "  Output error\n" : "\n");
  for (size_t index = 0; index < report.layers.size(); ++index) {
    const LayerReport& layer = report.layers[index];
    absl::StrAppendFormat(&text, "%5d  %10s  %10s  %5.2f  %11.2f%%", index,
                          FormatBytes(layer.source_bytes), FormatBytes(layer.bytes),
                          BitsPerWeight(layer), 100 * layer.weight_error);
    if (layer.output_error) absl::StrAppendFormat(&text, "  %11.2f%%", 100 * *layer.output_error);
    text += "\n";
  }
  const std::string groups =
      report.group_size > 0 ? absl::StrCat(" in groups of ", report.group_size) : "";
  return absl::StrCat(text, "Wrote ", command.out, " with ", command.method, groups, ": ",
                      FormatBytes(report.bytes), ", from ", FormatBytes(report.source_bytes),
                      ", in ", FormatSeconds(seconds), "\n");
}

}  // namespace

std::vector<std::string> QuantizeMethodNames() {
  std::vector<std::string> names;
  for (const Method& method : Methods()) names.emplace_back(method.name);
  return names;
}

std::vector<std::string> ScaleRuleNames() {
  return {std::begin(kScaleRules), std::end(kScaleRules)};
}

absl::Status Run(const QuantizeCommand& command) {
  QuantizeOptions options = {.out = command.out,
                             .overwrite = command.overwrite,
                             .max_shard_bytes = static_cast<int64_t>(command.max_shard_size * 1e9),
                             .method = *std::ranges::find(Methods(), command.method, &Method::name),
                             .group_size = command.group_size,
                             .on_progress = ProgressLog()};
  options.damping = static_cast<float>(command.damping.value_or(options.damping));
  if (!command.scale_rule.empty()) {
    options.scale_rule =
        static_cast<ScaleRule>(std::ranges::find(kScaleRules, command.scale_rule) - kScaleRules);
  }
  ABSL_RETURN_IF_ERROR(CheckFlags(command, options.method));
  const bool calibrates = options.method.algorithm != Algorithm::kNearest;
  std::string text;
  if (calibrates) {
    ABSL_ASSIGN_OR_RETURN(text, ReadText(command.text));
  }
  ABSL_ASSIGN_OR_RETURN(const EngineOptions engine, ResolveEngineOptions(command.model));
  const Clock::time_point start = Clock::now();
  if (calibrates) {
    ABSL_ASSIGN_OR_RETURN(options.text, TakeSamples(command, text, engine.model_folder));
  }
  CatchSignals();
  ABSL_ASSIGN_OR_RETURN(const QuantizeReport report, Quantize(engine, options));
  return Print((command.json ? AsJson : AsText)(command, report, SecondsSince(start)));
}

}  // namespace baton
