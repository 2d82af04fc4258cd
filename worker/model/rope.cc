#include "worker/model/rope.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <numbers>
#include <string>
#include <string_view>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

constexpr double kDefaultWindowTheta = 10000;
constexpr int kDefaultShortContext = 4096;
constexpr double kTurn = 2 * std::numbers::pi;

// What each kind of scaling starts from.
struct RopeConfig {
  const Config& model;
  const Config& parameters;
  double theta = 0;
};

void StretchContext(double length, ModelSpec& spec) {
  spec.max_context = static_cast<int>(std::clamp<double>(length, spec.max_context, kMaxConfigSize));
}

// The context that the model was trained with before it was stretched.
absl::StatusOr<int> ReadOriginalContext(const RopeConfig& config, const ModelSpec& spec) {
  constexpr std::string_view kKey = "original_max_position_embeddings";
  return (config.model.Has(kKey) ? config.model : config.parameters)
      .GetSize(kKey, spec.max_context);
}

absl::Status ScaleNothing(const RopeConfig& /*config*/, ModelSpec& /*spec*/) {
  return absl::OkStatus();
}

absl::Status ScaleLinear(const RopeConfig& config, ModelSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(const double factor, config.parameters.GetPositive("factor"));
  for (float& frequency : spec.rope.inverse_frequencies) frequency /= static_cast<float>(factor);
  StretchContext(spec.max_context * factor, spec);
  return absl::OkStatus();
}

// Slows the pairs that make few turns over the original context, and keeps those that make many.
// max_position_embeddings is already the stretched length.
absl::Status ScaleLlama3(const RopeConfig& config, ModelSpec& spec) {
  const Config& parameters = config.parameters;
  ABSL_ASSIGN_OR_RETURN(const float factor, parameters.GetPositive("factor"));
  ABSL_ASSIGN_OR_RETURN(const float few_turns, parameters.GetPositive("low_freq_factor"));
  ABSL_ASSIGN_OR_RETURN(const float many_turns, parameters.GetPositive("high_freq_factor"));
  ABSL_ASSIGN_OR_RETURN(const int context, ReadOriginalContext(config, spec));
  if (many_turns <= few_turns) {
    return parameters.Invalid("high_freq_factor", "must be above low_freq_factor");
  }
  for (float& frequency : spec.rope.inverse_frequencies) {
    const float wavelength = static_cast<float>(kTurn) / frequency;
    const float turns = static_cast<float>(context) / wavelength;
    const float kept = std::clamp((turns - few_turns) / (many_turns - few_turns), 0.0F, 1.0F);
    frequency = (1 - kept) * frequency / factor + kept * frequency;
  }
  return absl::OkStatus();
}

double YarnMagnitude(double factor, double mscale) {
  return factor <= 1 ? 1 : 0.1 * mscale * std::log(factor) + 1;
}

absl::StatusOr<double> ReadYarnMagnitude(const Config& parameters, double factor) {
  if (parameters.Has("attention_factor")) {
    LOG_IF(WARNING, parameters.Has("attn_factor"))
        << "YaRN's attn_factor is ignored, because attention_factor is set too";
    return parameters.GetPositive("attention_factor");
  }
  // The name in YaRN's own code and in vLLM, which transformers does not know.
  ABSL_ASSIGN_OR_RETURN(const double multiplier, parameters.GetPositive("attn_factor", 1));
  const auto magnitude = [factor](double mscale) { return YarnMagnitude(factor, mscale); };
  ABSL_ASSIGN_OR_RETURN(const double mscale, parameters.Get<double>("mscale", 0));
  ABSL_ASSIGN_OR_RETURN(const double all_dim, parameters.Get<double>("mscale_all_dim", 0));
  if (mscale < 0 || all_dim < 0) {
    return parameters.Invalid(mscale < 0 ? "mscale" : "mscale_all_dim", "must not be negative");
  }
  return multiplier *
         (mscale != 0 && all_dim != 0 ? magnitude(mscale) / magnitude(all_dim) : magnitude(1));
}

// Like llama3, but the blend is linear in a pair's index, and attention is sharpened.
absl::Status ScaleYarn(const RopeConfig& config, ModelSpec& spec) {
  const Config& parameters = config.parameters;
  ABSL_ASSIGN_OR_RETURN(const int context, ReadOriginalContext(config, spec));
  const double implied_factor = static_cast<double>(spec.max_context) / context;
  ABSL_ASSIGN_OR_RETURN(const double factor, parameters.GetPositive("factor", implied_factor));
  ABSL_ASSIGN_OR_RETURN(const double many_turns, parameters.GetPositive("beta_fast", 32));
  ABSL_ASSIGN_OR_RETURN(const double few_turns, parameters.GetPositive("beta_slow", 1));
  ABSL_ASSIGN_OR_RETURN(const bool truncate, parameters.Get<bool>("truncate", true));
  ABSL_ASSIGN_OR_RETURN(spec.rope.magnitude, ReadYarnMagnitude(parameters, factor));

  const int dim = spec.rope.rotary_dim();
  const auto pair_with_turns = [&](double turns) {
    return dim * std::log(context / (turns * kTurn)) / (2 * std::log(config.theta));
  };
  double first = pair_with_turns(many_turns);
  double last = pair_with_turns(few_turns);
  first = std::max(truncate ? std::floor(first) : first, 0.0);
  last = std::min(truncate ? std::ceil(last) : last, dim - 1.0);
  if (first == last) last += 0.001;

  for (int pair = 0; pair < dim / 2; ++pair) {
    const auto slowed = static_cast<float>(std::clamp((pair - first) / (last - first), 0.0, 1.0));
    float& frequency = spec.rope.inverse_frequencies[pair];
    frequency = slowed * frequency / static_cast<float>(factor) + (1 - slowed) * frequency;
  }
  StretchContext(context * factor, spec);
  return absl::OkStatus();
}

absl::Status DivideFrequencies(const Config& parameters, std::string_view key,
                               std::vector<float>& frequencies) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<double> divisors, parameters.GetList<double>(key));
  if (divisors.size() != frequencies.size() || std::ranges::min(divisors) <= 0) {
    return parameters.Invalid(key, "must hold a number above 0 for each pair of a head");
  }
  for (size_t i = 0; i < divisors.size(); ++i) frequencies[i] /= static_cast<float>(divisors[i]);
  return absl::OkStatus();
}

// Each pair has a divisor for short sequences and one for long ones. max_position_embeddings is
// already the stretched length.
absl::Status ScaleLongRope(const RopeConfig& config, ModelSpec& spec) {
  const Config& parameters = config.parameters;
  RopeSpec& rope = spec.rope;
  constexpr std::string_view kKey = "original_max_position_embeddings";
  const Config& holder = config.model.Has(kKey) ? config.model : parameters;
  ABSL_ASSIGN_OR_RETURN(rope.short_context, holder.GetSize(kKey, kDefaultShortContext));
  if (rope.short_context < 2) return holder.Invalid(kKey, "must be at least 2");
  const double implied_factor = static_cast<double>(spec.max_context) / rope.short_context;
  ABSL_ASSIGN_OR_RETURN(const double factor, parameters.GetPositive("factor", implied_factor));
  const double magnitude =
      factor <= 1 ? 1 : std::sqrt(1 + std::log(factor) / std::log(rope.short_context));
  ABSL_ASSIGN_OR_RETURN(rope.magnitude, parameters.GetPositive("attention_factor", magnitude));
  rope.long_frequencies = rope.inverse_frequencies;
  ABSL_RETURN_IF_ERROR(DivideFrequencies(parameters, "long_factor", rope.long_frequencies));
  return DivideFrequencies(parameters, "short_factor", rope.inverse_frequencies);
}

struct RopeKind {
  std::string_view name;
  absl::Status (*scale)(const RopeConfig& config, ModelSpec& spec);
};

constexpr RopeKind kRopeKinds[] = {{"default", ScaleNothing},
                                   {"linear", ScaleLinear},
                                   {"llama3", ScaleLlama3},
                                   {"yarn", ScaleYarn}};

// The last two are what early Phi-3 configs call it.
constexpr RopeKind kLongRopeKinds[] = {{"default", ScaleNothing},
                                       {"longrope", ScaleLongRope},
                                       {"su", ScaleLongRope},
                                       {"yarn", ScaleLongRope}};

absl::StatusOr<const RopeKind*> FindKind(const Config& parameters, const RopeOptions& options) {
  const std::string_view key = parameters.Has("rope_type") ? "rope_type" : "type";
  if (!parameters.Has(key) && parameters.Has("factor")) {
    return parameters.Invalid("rope_type", "is missing, so the factor would have no effect");
  }
  ABSL_ASSIGN_OR_RETURN(const std::string name, parameters.Get<std::string>(key, "default"));
  std::string known;
  for (const RopeKind& kind : options.is_long_rope ? kLongRopeKinds : kRopeKinds) {
    if (kind.name == name) return &kind;
    absl::StrAppend(&known, known.empty() ? "" : ", ", kind.name);
  }
  return parameters.Unsupported(key, absl::StrCat("the kinds of RoPE are ", known));
}

absl::StatusOr<int> ReadRotaryDim(const Config& model, const Config& parameters,
                                  const RopeOptions& options, int head_dim) {
  const bool is_new_layout = parameters.Has("partial_rotary_factor");
  const Config& holder = is_new_layout ? parameters : model;
  const std::string_view key = is_new_layout ? "partial_rotary_factor" : options.fraction_key;
  ABSL_ASSIGN_OR_RETURN(const double fraction,
                        holder.GetPositive(key, options.fraction > 0 ? options.fraction : 1));
  if (fraction == 1) {
    if (head_dim % 2 == 0) return head_dim;
    return model.Invalid("head_dim", absl::StrCat("must be even, not ", head_dim));
  }
  if (options.fraction == 0) return holder.Unsupported(key, "whole heads must be rotated");
  const auto dim = static_cast<int>(head_dim * std::min(fraction, 2.0));
  if (dim > 0 && dim <= head_dim && dim % 2 == 0) return dim;
  return holder.Invalid(key, absl::StrCat("must leave an even part of a head of ", head_dim));
}

// rope_scaling wins, as in transformers. That drops a rope_theta inside rope_parameters, which is
// what comes of pasting a model card's rope_scaling into a config of the new layout.
absl::StatusOr<Config> ReadParameters(const Config& model) {
  ABSL_ASSIGN_OR_RETURN(Config scaling, model.GetSection("rope_scaling"));
  ABSL_ASSIGN_OR_RETURN(Config parameters, model.GetSection("rope_parameters"));
  if (scaling.empty()) return parameters;
  if (parameters.Has("rope_theta") && !scaling.Has("rope_theta") && !model.Has("rope_theta")) {
    return model.Invalid("rope_scaling",
                         "hides rope_parameters.rope_theta; move its fields into rope_parameters");
  }
  return scaling;
}

absl::Status ReadOneRope(const Config& model, const Config& parameters, const RopeOptions& options,
                         ModelSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(const int dim, ReadRotaryDim(model, parameters, options, spec.head_dim));
  ABSL_ASSIGN_OR_RETURN(const RopeKind* kind, FindKind(parameters, options));
  // The old layout has it at the top, and the new one among the parameters.
  const bool is_new_layout = parameters.Has("rope_theta");
  const Config& holder = is_new_layout ? parameters : model;
  const std::string_view key = is_new_layout ? "rope_theta" : options.theta_key;
  ABSL_ASSIGN_OR_RETURN(const double theta, holder.GetPositive(key, options.theta));
  if (theta <= 1) return holder.Invalid(key, "must be above 1");

  std::vector<float>& frequencies = spec.rope.inverse_frequencies;
  for (int i = 0; i < dim; i += 2) {
    const float exponent = static_cast<float>(i) / static_cast<float>(dim);
    frequencies.push_back(1 / std::pow(static_cast<float>(theta), exponent));
  }
  // Not a field of transformers': a GGUF file keeps the result of Llama 3's scaling, and not its
  // terms.
  if (parameters.Has("frequency_divisors")) {
    ABSL_RETURN_IF_ERROR(DivideFrequencies(parameters, "frequency_divisors", frequencies));
  }
  return kind->scale({model, parameters, theta}, spec);
}

// rope_scaling is for the layers without a window. max_position_embeddings is already stretched.
absl::Status ReadRopeByLayerType(const Config& model, const RopeOptions& options, ModelSpec& spec) {
  ABSL_ASSIGN_OR_RETURN(const Config scaling, model.GetSection("rope_scaling"));
  ABSL_ASSIGN_OR_RETURN(const Config both, model.GetSection("rope_parameters"));
  ABSL_ASSIGN_OR_RETURN(const Config full, both.GetSection("full_attention"));
  ABSL_ASSIGN_OR_RETURN(const Config sliding, both.GetSection("sliding_attention"));
  if (!both.empty() && full.empty() && sliding.empty()) {
    return model.Invalid("rope_parameters", "must hold full_attention and sliding_attention");
  }
  if (!scaling.empty() && !full.empty()) {
    return model.Invalid("rope_scaling",
                         "hides rope_parameters.full_attention; move its fields there");
  }
  const int context = spec.max_context;
  ABSL_RETURN_IF_ERROR(ReadOneRope(
      model, sliding, {.theta = kDefaultWindowTheta, .theta_key = "rope_local_base_freq"}, spec));
  spec.window_rope = std::exchange(spec.rope, {});
  spec.max_context = context;
  ABSL_RETURN_IF_ERROR(ReadOneRope(model, full.empty() ? scaling : full, options, spec));
  spec.max_context = context;
  return absl::OkStatus();
}

}  // namespace

absl::Status ReadRope(const Config& config, const RopeOptions& options, ModelSpec& spec) {
  if (options.by_layer_type) return ReadRopeByLayerType(config, options, spec);
  ABSL_ASSIGN_OR_RETURN(const Config parameters, ReadParameters(config));
  for (const std::string_view layer_type : {"full_attention", "sliding_attention"}) {
    if (parameters.Has(layer_type)) {
      return parameters.Unsupported(layer_type, "all layers must share one RoPE");
    }
  }
  return ReadOneRope(config, parameters, options, spec);
}

absl::StatusOr<double> ReadWholeHeadMagnitude(const Config& config) {
  ABSL_ASSIGN_OR_RETURN(const Config parameters, ReadParameters(config));
  ABSL_ASSIGN_OR_RETURN(const RopeKind* kind, FindKind(parameters, {}));
  ABSL_ASSIGN_OR_RETURN(const double mscale, parameters.Get<double>("mscale_all_dim", 0));
  if (kind->scale == ScaleNothing || mscale == 0) return 1;
  ABSL_ASSIGN_OR_RETURN(const double factor, parameters.GetPositive("factor"));
  return YarnMagnitude(factor, mscale);
}

void FitRopeToContext(std::optional<int> max_model_len, ModelSpec& spec) {
  RopeSpec& rope = spec.rope;
  if (rope.long_frequencies.empty()) return;
  if (max_model_len > rope.short_context) {
    rope.inverse_frequencies = rope.long_frequencies;
  } else {
    spec.max_context = std::min(spec.max_context, rope.short_context);
  }
}

std::vector<float> RopeTable(const RopeSpec& rope, int first, int count) {
  const size_t num_pairs = rope.inverse_frequencies.size();
  std::vector<float> table(2 * num_pairs * count);
  for (int i = 0; i < count; ++i) {
    float* row = table.data() + 2 * num_pairs * i;
    for (size_t pair = 0; pair < num_pairs; ++pair) {
      const float angle = static_cast<float>(first + i) * rope.inverse_frequencies[pair];
      row[pair] = std::cos(angle) * rope.magnitude;
      row[num_pairs + pair] = std::sin(angle) * rope.magnitude;
    }
  }
  return table;
}

}  // namespace baton
