// The arguments of the back ends' ops, and what each op computes.
//
// Every pointer is device memory. Activations and the KV cache have the back end's types for them;
// per-channel vectors (norm gains, biases) are always float. Ops compute in float. The counts in
// these structs size the launch; everything that differs between two replays of a graph is read
// from device memory.
#pragma once

#include <cstdint>
#include <span>

#include "kernels/kv_layout.h"
#include "kernels/tensor.h"

namespace baton {

// The tokens of one step: a ragged batch, in which sequence s owns tokens query_starts[s] up to
// query_starts[s + 1]. Those are the last of its seq_lens[s] tokens.
//
// Graphs pad a batch with decode sequences that have one token, seq_len 0, position 0 and slot -1.
// These store nothing, and their attention output is zero.
struct Batch {
  int num_tokens = 0;
  int num_seqs = 0;
  // The first sequences, each with exactly one token. The others have any number above zero.
  int num_decode_seqs = 0;

  const int32_t* positions = nullptr;     // [num_tokens]
  const int32_t* slots = nullptr;         // [num_tokens], where each token's KV is stored.
  const int32_t* query_starts = nullptr;  // [num_seqs + 1]
  const int32_t* seq_lens = nullptr;      // [num_seqs]
  // Sequence s keeps its i-th block in block_tables[block_table_starts[s] + i].
  const int32_t* block_table_starts = nullptr;  // [num_seqs]
  const int32_t* block_tables = nullptr;
};

// out[t] = scale * table[token_table[token_indices[t]]], plus position_table[positions[t]] if there
// is one.
// Reading ids through the token table lets a step consume tokens that the host has not seen yet.
struct EmbedArgs {
  Matrix out;
  Weight table;
  const int32_t* token_table = nullptr;
  const int32_t* token_indices = nullptr;  // [out.rows]
  Weight position_table;                   // Optional.
  const int32_t* positions = nullptr;      // [out.rows]
  // The token of the table's first row. A token outside a shard's table gets zeros from it.
  int first_token = 0;
  float scale = 1;  // Only without a position table.
};

enum class NormKind : uint8_t { kRms, kLayer };

// With r = row_indices ? row_indices[i] : i and x = residual[r] + delta[r], rounded to the
// activation type: out[i] = Normalize(x) * gain + bias. Without row_indices, x is also written back
// to residual[r]. `out` overlaps neither input.
struct AddNormArgs {
  Matrix out;
  Matrix residual;
  Matrix delta;                          // Optional.
  const int32_t* row_indices = nullptr;  // Optional; [out.rows]
  NormKind kind = NormKind::kRms;
  const float* gain = nullptr;  // [cols]
  const float* bias = nullptr;  // Optional; [cols]
  float epsilon = 0;
  // Optional: the weight of the one Linear that reads `out`. The back end may then leave the result
  // only in the form that this weight's kernel wants; see LinearArgs::in_is_prepared.
  Weight reader;
  // Optional; [cols]. The delta is then RMS-normalised and multiplied by this before it is added.
  const float* delta_gain = nullptr;
  // Normalises residual[r] as it was before the delta, which is still added.
  bool norm_before_add = false;
};

enum class Activation : uint8_t { kNone, kSilu, kGeluTanh, kGeluErf, kRelu };

// With y = in * weight^T + bias: out = activation(y), or if the weight is gated,
// out = activation(first half of y) * second half of y.
// `out` has the activation type; with no activation and no bias it may be float instead (logits).
struct LinearArgs {
  Matrix out;
  Matrix in;
  Weight weight;
  const float* bias = nullptr;  // Optional; [weight.rows]
  Activation activation = Activation::kNone;
  bool gated = false;  // As the weight was loaded.
  // Room for [in.rows, weight.rows] activations. Needed only with an activation.
  void* scratch = nullptr;
  // Optional, as in AddNormArgs.
  Weight reader;
  // The op just before this one wrote `in`, with `weight` as its reader.
  bool in_is_prepared = false;
  // Only for logits. If not 0, out = softcap * tanh(y / softcap).
  float softcap = 0;
};

// For each token's row of `qkv`, which is [num_heads queries | keys | values] of head_dim each:
// RMS-normalises each query and key head if there are gains, rotates them if there is a table,
// writes the queries back in place, and stores keys and values at the token's slot.
// Rotation turns a head's first rotary_dim elements, pairing element i with i + rotary_dim / 2.
struct RopeStoreArgs {
  Matrix qkv;
  Batch batch;
  KvCache cache;
  int num_heads = 0;
  // Optional; [position][rotary_dim]: rotary_dim / 2 cosines, then as many sines.
  const float* cos_sin = nullptr;
  const float* query_gain = nullptr;  // Optional, together with key_gain; [head_dim]
  const float* key_gain = nullptr;
  float epsilon = 0;
  int rotary_dim = 0;  // Even; 0 is head_dim.
};

// Causal attention of the queries in `qkv` over the cache, which already holds this step's tokens.
// Query head h reads KV head h / (num_heads / num_kv_heads).
struct AttentionArgs {
  Matrix out;  // [num_tokens, num_heads * head_dim]
  Matrix qkv;  // As RopeStore left it.
  Batch batch;
  KvCache cache;
  int num_heads = 0;
  float scale = 0;  // Multiplies q . k
  // A query sees this many tokens, itself included. 0 is all.
  int sliding_window = 0;
  // If not 0, a scaled score s becomes softcap * tanh(s / softcap).
  float softcap = 0;
};

struct BlockCopy {
  int32_t block = 0;
  // KvPool::block_bytes() of device memory, or of memory from AllocateHost; aligned to 16 bytes.
  void* outside = nullptr;
};

enum class CopyDirection : uint8_t { kOutOfPool, kIntoPool };

// Moves whole blocks out of or into the pool, in no particular order.
struct CopyBlocksArgs {
  KvPool pool;
  CopyDirection direction = CopyDirection::kOutOfPool;
  std::span<const BlockCopy> copies;  // In host memory; not read after the call returns.
};

inline constexpr int kMaxTopLogprobs = 20;

struct LogitBias {
  int32_t token = 0;
  float bias = 0;
};

enum class TokenSource : int32_t {
  kDraw,
  // The row only reports the token at its position: a prompt's, or the one that its chain draws.
  kTable,
};

// How one row of logits is sampled. The defaults turn every stage off.
struct SampleParams {
  uint64_t seed = 0;  // See sampling_noise.h.
  // The sequence so far is token_table[token_start, token_start + position). The new token is
  // written right after it.
  int32_t token_start = 0;
  int32_t position = 0;
  int32_t num_prompt_tokens = 0;
  // This row's range of SampleArgs::biases. Its tokens are distinct.
  int32_t bias_start = 0;
  int32_t num_biases = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
  float temperature = 0;  // 0 is greedy; otherwise at least 1e-5.
  int32_t top_k = 0;
  float top_p = 1;
  float min_p = 0;
  // -1: no logprobs. 0 to kMaxTopLogprobs: the token's own, and this many of the best.
  int32_t num_logprobs = -1;
  TokenSource source = TokenSource::kDraw;
};

// Logprobs are those of the logits as given, before any stage. Fields not asked for are undefined.
struct SampleResult {
  int32_t token = 0;
  float logprob = 0;
  int32_t top_tokens[kMaxTopLogprobs] = {};  // Most likely first; the lower id first among equals.
  float top_logprobs[kMaxTopLogprobs] = {};
  float mirostat_mu = 0;  // After this token.
};

// A set of tokens has bit t % 32 of word t / 32 set for each token t.
constexpr int TokenSetWords(int vocab_size) { return (vocab_size + 31) / 32; }
// In place of the index of a set's first word.
inline constexpr int kNoTokenSet = -1;

// The rows of scratch that a chain works in.
inline constexpr int kChainScratchRows = 3;

struct ChainParams;  // In samplers/chain.h.

struct ChainArgs {
  int count = 0;
  const ChainParams* params = nullptr;  // [count], each for another row.
  const uint32_t* token_sets = nullptr;
  float* states = nullptr;  // Mirostat's, which outlast the step.
  // How many chains SampleArgs::scratch has room for; at least one.
  int num_at_once = 0;
};

// Chooses one token per row, leaving `logits` unchanged:
//  1. Adds the biases.
//  2. Applies the repetition penalty to tokens anywhere in the sequence, then the frequency and
//     presence penalties to tokens after the prompt.
//  3. If greedy, takes the largest logit, the lowest id among equals.
//  4. Otherwise divides by the temperature. Keeps the top_k largest; of those, renormalised, the
//     fewest largest whose mass reaches top_p; and of those, the ones at least min_p times as
//     likely as the best. Ties at a cut are all kept, and the best token always is.
//  5. Takes the kept token with the largest logit + GumbelNoise, which is an exact draw.
// A row with a chain has more stages, in an order of its own; see samplers/chain.h.
// The token is inside the vocabulary whatever the logits hold, NaN included.
struct SampleArgs {
  Matrix logits;                         // Float; [rows, vocabulary]
  const SampleParams* params = nullptr;  // [rows]
  const LogitBias* biases = nullptr;
  int32_t* token_table = nullptr;
  SampleResult* results = nullptr;  // [rows]
  float* scratch = nullptr;         // As large as `logits`.
  ChainArgs chains;
};

}  // namespace baton
