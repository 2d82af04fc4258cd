// Sample.
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iterator>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status_matchers.h"
#include "absl/strings/str_format.h"
#include "kernels/sampling_noise.h"
#include "tests/kernels/op_test.h"
#include "tests/kernels/support/device_array.h"
#include "tests/kernels/support/sample_reference.h"

namespace baton {
namespace {

constexpr int kSmallVocabulary = 1001;

// The stages of a plain row, in its order. The others are off.
ChainParams PlainChain() {
  ChainParams chain;
  auto next = chain.order.begin();
  for (const std::string_view name : {"penalties", "temperature", "top_p_top_k", "min_p"}) {
    const auto name_of = [](int number) { return ChainParams::kNames[number]; };
    std::iter_swap(next++, std::ranges::find(chain.order, name, name_of));
  }
  return chain;
}

// Every stage is on, at `level`, or at `share` where it takes no more than 1.
ChainParams ExtremeChain(float level, float share) {
  ChainParams chain;
  chain.dry_multiplier = level;
  chain.dry_base = 1 + level;
  chain.no_repeat_ngram_size = 1;
  chain.dynatemp_max = level;
  chain.dynatemp_exponent = level;
  chain.nsigma = level;
  chain.top_a = level;
  chain.tfs = share;
  chain.eta_cutoff = share;
  chain.epsilon_cutoff = share;
  chain.typical_p = share;
  chain.smoothing_factor = level;
  chain.smoothing_curve = level;
  chain.xtc_threshold = share;
  chain.xtc_probability = 1;
  chain.skew = level;
  chain.mirostat = true;
  chain.mirostat_mu = -level;
  chain.mirostat_tau = 1000;
  chain.mirostat_eta = 1000;
  return chain;
}

// How a row's logits are drawn.
enum class Logits {
  kPeaked,  // A dozen close contenders hold most of the mass, so a wrong cut changes the draw.
  kFlat,    // The cuts fall deep among the tokens.
  kTied,    // Peaked, and rounded to whole numbers.
  kMasked,  // Peaked, and every other token is at minus infinity.
  kNegative,
};

struct SampleCase {
  SampleParams params;
  Logits logits = Logits::kPeaked;
  bool biased = false;
  bool chained = false;
};

std::string Describe(const SampleRow& row) {
  const SampleParams& params = row.params;
  return absl::StrFormat(
      "vocabulary %d, temperature %g, top_k %d, top_p %g, min_p %g, penalties %g %g %g, %d biases",
      row.logits.size(), params.temperature, params.top_k, params.top_p, params.min_p,
      params.repetition_penalty, params.frequency_penalty, params.presence_penalty,
      row.biases.size());
}

class SampleTest : public OpTest {
 protected:
  SampleRow MakeRow(const SampleCase& test, int vocabulary) {
    SampleRow row{.logits = random_.Floats(vocabulary, 1.5F), .params = test.params};
    row.params.seed = ChoiceSeed(random_.Below(1 << 30), 0);
    if (test.chained) row.chain = PlainChain();
    std::vector<int32_t> contenders = random_.Integers(10, vocabulary);
    contenders.insert(contenders.end(), {0, vocabulary - 1});
    if (test.logits != Logits::kFlat) {
      for (const int token : contenders) row.logits[token] = 12 + 0.7F * random_.Normal();
    }
    for (int token = 0; test.logits > Logits::kFlat && token < vocabulary; ++token) {
      float& logit = row.logits[token];
      if (test.logits == Logits::kTied) logit = std::round(logit);
      if (test.logits == Logits::kMasked && token % 2 == 1) logit = -INFINITY;
      if (test.logits == Logits::kNegative) logit -= 16;
    }

    // Some contenders are in the prompt, some in the output, several times, and some in neither.
    row.prompt = random_.Integers(random_.Below(8) == 0 ? 1500 : 20, vocabulary);
    for (const int i : random_.Integers(5, 8)) row.prompt.push_back(contenders[i]);
    for (const int i : random_.Integers(random_.Below(12), 7))
      row.output.push_back(contenders[4 + i]);
    if (test.biased) {
      const int best = std::ranges::max_element(row.logits) - row.logits.begin();
      row.biases = {{best, -100}, {(best + 1) % vocabulary, 12}};
      if (contenders[5] != best && contenders[5] != row.biases[1].token) {
        row.biases.push_back({contenders[5], 3});
      }
    }
    return row;
  }

  // Samples the rows as one batch. Checks that the op wrote the new tokens and left all else alone.
  std::vector<SampleResult> Run(const std::vector<SampleRow>& rows) {
    HostMatrix logits(std::ssize(rows), std::ssize(rows[0].logits));
    std::vector<SampleParams> all_params;
    std::vector<LogitBias> biases;
    std::vector<int32_t> tokens;
    std::vector<ChainParams> chains;
    for (const SampleRow& row : rows) {
      std::copy(row.logits.begin(), row.logits.end(), logits[std::ssize(all_params)].data());
      SampleParams& params = all_params.emplace_back(row.params);
      params.token_start = std::ssize(tokens);
      params.position = row.position();
      params.num_prompt_tokens = std::ssize(row.prompt);
      params.bias_start = std::ssize(biases);
      params.num_biases = std::ssize(row.biases);
      biases.insert(biases.end(), row.biases.begin(), row.biases.end());
      tokens.insert(tokens.end(), row.prompt.begin(), row.prompt.end());
      tokens.insert(tokens.end(), row.output.begin(), row.output.end());
      tokens.push_back(params.source == TokenSource::kTable ? row.prompt.back() : -1);
      if (!row.chain) continue;
      params.source = TokenSource::kTable;
      chains.push_back(*row.chain);
      chains.back().row = chains.back().state_index = std::ssize(all_params) - 1;
    }

    const DeviceMatrix device_logits(backend(), DType::kF32, logits);
    const DeviceArray device_params(backend(), all_params);
    const DeviceArray device_biases(backend(), biases);
    const DeviceArray token_table(backend(), tokens);
    const DeviceArray<SampleResult> device_results(backend(), rows.size());
    const DeviceArray<float> scratch(backend(), logits.values.size());
    const DeviceArray device_chains(backend(), chains);
    const DeviceArray<float> states(backend(), rows.size());
    backend().Sample({.logits = device_logits.view(),
                      .params = device_params.data(),
                      .biases = device_biases.data(),
                      .token_table = token_table.data(),
                      .results = device_results.data(),
                      .scratch = scratch.data(),
                      .chains = {.count = static_cast<int>(chains.size()),
                                 .params = device_chains.data(),
                                 .states = states.data(),
                                 .num_at_once = logits.rows / kChainScratchRows}});

    std::vector<SampleResult> results = device_results.Read();
    for (size_t i = 0; i < rows.size(); ++i) {
      tokens[all_params[i].token_start + all_params[i].position] = results[i].token;
    }
    EXPECT_EQ(token_table.Read(), tokens);
    ABSL_EXPECT_OK(Compare(device_logits.Read(), ExpectedMatrix(logits)));
    return results;
  }

  // Runs the cases side by side: many draws of each in a small vocabulary, and one in real ones.
  void Check(const std::vector<SampleCase>& cases) {
    for (const int vocabulary : {kSmallVocabulary, 50257, 128256}) {
      const size_t num_rows = vocabulary == kSmallVocabulary ? kMaxNumSeqs : cases.size();
      std::vector<SampleRow> rows(num_rows);
      for (size_t i = 0; i < num_rows; ++i) rows[i] = MakeRow(cases[i % cases.size()], vocabulary);
      const std::vector<SampleResult> results = Run(rows);

      std::vector<bool> reported(cases.size());
      for (size_t i = 0; i < num_rows; ++i) {
        if (reported[i % cases.size()]) continue;
        const absl::Status status = CheckSample(rows[i], results[i]);
        ABSL_EXPECT_OK(status) << "case " << i % cases.size() << ", row " << i << ": "
                               << Describe(rows[i]);
        reported[i % cases.size()] = !status.ok();
      }
    }
  }
};
BATON_INSTANTIATE_OP_TEST(SampleTest, AllBackends());

TEST_P(SampleTest, GreedyTakesTheLowestOfTheBest) {
  Check({{},
         {.logits = Logits::kTied},
         {.logits = Logits::kMasked},
         {.logits = Logits::kNegative},
         {{.top_k = 5, .top_p = 0.5F, .min_p = 0.1F}}});
}

TEST_P(SampleTest, DrawsAtAnyTemperatureBesideGreedyRows) {
  Check({{{.temperature = 1}},
         {},
         {{.temperature = 1e-5F}},
         {{.temperature = 1e-5F}, Logits::kTied},
         {{.temperature = 0.6F}, Logits::kFlat},
         {{.temperature = 100}},
         {{.temperature = 2}, Logits::kMasked}});
}

TEST_P(SampleTest, KeepsTheTopK) {
  Check({{{.temperature = 1, .top_k = 1}},
         {{.temperature = 2, .top_k = 3}},
         {{.temperature = 2, .top_k = 3}, Logits::kTied},
         {{.temperature = 2, .top_k = 4}, Logits::kNegative},
         {{.temperature = 5, .top_k = 50}, Logits::kFlat},
         {{.temperature = 50, .top_k = 700}, Logits::kMasked},
         {{.temperature = 5, .top_k = 30000}, Logits::kFlat},
         {{.temperature = 1, .top_k = 1 << 30}}});
}

TEST_P(SampleTest, KeepsTheTopP) {
  Check({{{.temperature = 1, .top_p = 0}},
         {{.temperature = 1, .top_p = 0}, Logits::kTied},
         {{.temperature = 1, .top_p = 0.4F}},
         {{.temperature = 1, .top_p = 0.4F}, Logits::kTied},
         {{.temperature = 0.7F, .top_p = 0.8F}, Logits::kMasked},
         {{.temperature = 2, .top_p = 0.5F}, Logits::kFlat},
         {{.temperature = 1, .top_p = 0.9999999F}},
         {{.temperature = 1e-5F, .top_p = 0.9F}}});
}

TEST_P(SampleTest, KeepsTheMinP) {
  Check({{{.temperature = 1, .min_p = 0.4F}},
         {{.temperature = 3, .min_p = 0.5F}, Logits::kFlat},
         {{.temperature = 1, .min_p = 1}},
         {{.temperature = 1, .min_p = 1}, Logits::kTied}});
}

TEST_P(SampleTest, AppliesBiasesAndPenalties) {
  Check({{.biased = true},
         {{.repetition_penalty = 1.1F}},
         {{.repetition_penalty = 0.9F}},
         {{.repetition_penalty = 1.3F}, Logits::kNegative},
         {{.frequency_penalty = 0.4F}},
         {{.frequency_penalty = -0.4F}},
         {{.presence_penalty = 0.8F}},
         {{.presence_penalty = -0.8F}}});
}

TEST_P(SampleTest, RunsTheStagesInOrder) {
  const SampleParams all{.repetition_penalty = 1.1F,
                         .frequency_penalty = -0.3F,
                         .presence_penalty = -0.5F,
                         .temperature = 1.5F,
                         .top_k = 8,
                         .top_p = 0.8F,
                         .min_p = 0.2F,
                         .num_logprobs = 3};
  Check({{.params = all, .biased = true},
         {.params = all, .logits = Logits::kNegative, .biased = true},
         {{.temperature = 2, .top_k = 5, .top_p = 0.6F}},
         {{.temperature = 2, .top_k = 5, .top_p = 0.6F}, Logits::kTied},
         {{.temperature = 1, .top_p = 0.7F, .min_p = 0.3F}},
         {{.temperature = 3, .top_k = 400, .top_p = 0.5F}, Logits::kFlat}});
}

TEST_P(SampleTest, ReportsLogprobsOfTheLogitsAsGiven) {
  Check({{{.num_logprobs = 0}},
         {{.temperature = 3, .num_logprobs = 1}, Logits::kFlat},
         {{.num_logprobs = kMaxTopLogprobs}, Logits::kTied},
         {{.temperature = 1, .num_logprobs = kMaxTopLogprobs}, Logits::kMasked},
         {.params = {.repetition_penalty = 2, .temperature = 0.5F, .top_k = 2, .num_logprobs = 5},
          .biased = true}});
}

TEST_P(SampleTest, ReportsATokenThatIsGiven) {
  SampleRow row = MakeRow({{.num_logprobs = 3}}, kSmallVocabulary);
  row.prompt.push_back(77);
  SampleRow given = row;
  given.params.source = TokenSource::kTable;
  row.biases = {{77, 100}};
  const SampleResult result = Run({given}).front();
  ABSL_EXPECT_OK(CheckSample(row, result));
}

// The further stages are compared with their references end to end.
TEST_P(SampleTest, AChainHasThePlainStagesToo) {
  Check({{.logits = Logits::kTied, .chained = true},
         {{.temperature = 1}},
         {.params = {.temperature = 3, .top_k = 400, .top_p = 0.5F},
          .logits = Logits::kFlat,
          .chained = true},
         {.params = {.temperature = 2, .top_k = 3}, .logits = Logits::kTied, .chained = true},
         {.params = {.temperature = 1, .min_p = 0.3F}, .logits = Logits::kMasked, .chained = true},
         {.params = {.repetition_penalty = 1.1F,
                     .frequency_penalty = -0.3F,
                     .presence_penalty = -0.5F,
                     .temperature = 1.5F,
                     .num_logprobs = 3},
          .biased = true,
          .chained = true}});
}

TEST_P(SampleTest, AChainStaysInTheVocabularyWhateverItIsGiven) {
  std::vector<SampleRow> rows;
  for (const float level : {1e-30F, 0.5F, 3e38F}) {
    const float share = std::min(level, 0.999F);
    const SampleCase test = {{.temperature = 1e-5F, .top_k = 500, .top_p = share, .min_p = share}};
    for (const float value : {NAN, INFINITY, -INFINITY, 3e38F, -3e38F}) {
      for (const int stride : {1, 7, kSmallVocabulary}) {
        SampleRow& row = rows.emplace_back(MakeRow(test, kSmallVocabulary));
        for (int i = 0; i < kSmallVocabulary; i += stride) row.logits[i] = value;
        auto& order = row.chain.emplace(ExtremeChain(level, share)).order;
        // Each stage comes first in some row, before the others have narrowed it.
        std::ranges::rotate(order, order.begin() + rows.size() % order.size());
      }
    }
  }
  for (const SampleResult& result : Run(rows)) {
    EXPECT_TRUE(result.token >= 0 && result.token < kSmallVocabulary) << result.token;
    EXPECT_TRUE(std::isfinite(result.mirostat_mu));
  }
}

TEST_P(SampleTest, HandlesEqualLogitsAndALoneSurvivor) {
  std::vector<SampleRow> rows;
  for (const float temperature : {0.0F, 1.0F}) {
    const SampleCase test{
        {.temperature = temperature, .top_k = 40, .top_p = 0.5F, .num_logprobs = 4}};
    rows.push_back(MakeRow(test, 50257));
    std::ranges::fill(rows.back().logits, 3.0F);
    rows.push_back(MakeRow(test, 50257));
    std::ranges::fill(rows.back().logits, -INFINITY);
    rows.back().logits[31337] = -5;
  }
  const std::vector<SampleResult> results = Run(rows);
  for (size_t i = 0; i < rows.size(); ++i) ABSL_EXPECT_OK(CheckSample(rows[i], results[i])) << i;
}

TEST_P(SampleTest, StaysInTheVocabularyWhateverTheLogits) {
  const SampleParams stages[] = {{.num_logprobs = 5},
                                 {.temperature = 1},
                                 {.temperature = 1e-5F, .top_p = 0.9F},
                                 {.repetition_penalty = 1.2F,
                                  .temperature = 1,
                                  .top_k = 5,
                                  .top_p = 0.9F,
                                  .min_p = 0.1F,
                                  .num_logprobs = 5}};
  std::vector<SampleRow> rows = {MakeRow({stages[3]}, kSmallVocabulary)};
  for (const SampleParams& params : stages) {
    for (const float value : {NAN, INFINITY, -INFINITY, 3e38F}) {
      for (const int stride : {1, 7, kSmallVocabulary}) {
        rows.push_back(MakeRow({params}, kSmallVocabulary));
        for (int i = 0; i < kSmallVocabulary; i += stride) rows.back().logits[i] = value;
      }
    }
  }
  const std::vector<SampleResult> results = Run(rows);
  ABSL_EXPECT_OK(CheckSample(rows[0], results[0]));
  const auto in_vocabulary = [](int token) { return token >= 0 && token < kSmallVocabulary; };
  for (size_t i = 1; i < rows.size(); ++i) {
    EXPECT_PRED1(in_vocabulary, results[i].token) << "row " << i;
    for (int rank = 0; rank < rows[i].params.num_logprobs; ++rank) {
      EXPECT_PRED1(in_vocabulary, results[i].top_tokens[rank]) << "row " << i;
    }
  }
}

// The other tests trust GumbelNoise; this one checks the distribution that it gives.
TEST_P(SampleTest, DrawsFollowTheSoftmax) {
  constexpr double kProbabilities[] = {0.35, 0.25, 0.15, 0.1, 0.07, 0.05, 0.02, 0.01};
  constexpr int kNumLikely = std::size(kProbabilities);
  constexpr int kSpacing = 125;
  constexpr int kNumPositions = 32;
  SampleRow row{.logits = std::vector<float>(kSmallVocabulary, -6),
                .params = {.temperature = 0.8F, .top_k = kNumLikely}};
  for (int i = 0; i < kNumLikely; ++i) {
    row.logits[i * kSpacing] = row.params.temperature * std::log(kProbabilities[i]);
  }

  std::vector<int> counts(kNumLikely);
  for (int position = 0; position < kNumPositions; ++position) {
    row.prompt.push_back(0);
    std::vector<SampleRow> rows(kMaxNumSeqs, row);
    for (int i = 0; i < kMaxNumSeqs; ++i) rows[i].params.seed = ChoiceSeed(7, i);
    for (const SampleResult& result : Run(rows)) {
      ASSERT_EQ(result.token % kSpacing, 0);
      ++counts.at(result.token / kSpacing);
    }
  }
  double chi_square = 0;
  for (int i = 0; i < kNumLikely; ++i) {
    const double expected = kProbabilities[i] * kNumPositions * kMaxNumSeqs;
    chi_square += (counts[i] - expected) * (counts[i] - expected) / expected;
  }
  // The 99.9th percentile for 7 degrees of freedom.
  EXPECT_LT(chi_square, 24.32) << testing::PrintToString(counts);
}

}  // namespace
}  // namespace baton
