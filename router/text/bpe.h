// Byte-pair encoding of single words. Bpe is immutable and thread-safe; each call to encode a text
// makes its own Bpe::Encoder.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "router/text/tokenizer_spec.h"
#include "router/text/unicode.h"

namespace baton {

class Bpe {
 public:
  class Encoder;

  // With `map_bytes`, words arrive as raw bytes and the pieces are in the byte alphabet.
  static absl::StatusOr<Bpe> Create(const BpeSpec& spec, std::span<const AddedToken> added_tokens,
                                    bool map_bytes);

 private:
  static constexpr int32_t kNoToken = -1;

  struct Merge {
    uint32_t rank;
    int32_t id;
  };

  static uint64_t PairKey(int32_t left, int32_t right) {
    return static_cast<uint64_t>(left) << 32 | static_cast<uint32_t>(right);
  }

  absl::Status IndexCharacters(const BpeSpec& spec);
  absl::Status IndexMerges(const BpeSpec& spec);
  void IndexWholeWords(const BpeSpec& spec);
  int32_t CharacterId(char32_t code_point) const;

  bool map_bytes_ = false;
  bool fuse_unk_ = false;
  int32_t unk_id_ = kNoToken;
  // The pieces that are one character: the commonest by index, and the rest.
  std::array<int32_t, kByteAlphabetEnd> low_character_ids_{};
  absl::flat_hash_map<char32_t, int32_t> character_ids_;
  // The "<0x00>" pieces, if byte fallback is on.
  std::array<int32_t, 256> byte_ids_{};
  absl::flat_hash_map<uint64_t, Merge> merges_;
  // Every word that encodes to one token, which is most words of a text. It does the work of a
  // word cache, but is never cold and needs no lock.
  absl::flat_hash_map<std::string, int32_t> whole_words_;
  absl::flat_hash_set<int32_t> special_ids_;
  // SentencePiece-style tokenizers pass a whole text as one word. If no merge reaches across the
  // start of a run of space markers, cutting there gives the same ids sooner.
  bool cut_at_space_markers_ = false;
};

// Holds the buffers that the words of one text share. For one thread.
class Bpe::Encoder {
 public:
  // Unless `allow_special`, no merge makes a special token, even if the vocabulary has one for it.
  Encoder(const Bpe& bpe, bool allow_special) : bpe_(bpe), allow_special_(allow_special) {}

  // Appends the ids of `word`, which is shorter than 2 GiB. O(n log n) in its length.
  void Encode(std::string_view word, std::vector<int32_t>& ids);

 private:
  friend class Bpe;

  // A node of a linked list over `symbols_`, with -1 at both ends.
  struct Symbol {
    // kNoToken once merged into its left neighbour.
    int32_t id;
    int32_t previous;
    int32_t next;
    // With the next symbol; its id is kNoToken if there is none.
    Merge merge;
  };

  bool IsAllowed(int32_t id) const { return allow_special_ || !bpe_.special_ids_.contains(id); }
  void EncodePart(std::string_view part, std::vector<int32_t>& ids);
  // `text` is written as the pieces are.
  void MergePieces(std::string_view text, std::vector<int32_t>& ids);
  void SplitIntoSymbols(std::string_view text);
  bool AddByteSymbols(std::string_view character);
  void AddSymbol(int32_t id);
  void QueueMerge(int32_t position);

  const Bpe& bpe_;
  bool allow_special_;
  std::string mapped_;
  std::vector<Symbol> symbols_;
  // A min-heap of rank << 32 | position. An entry is stale if the symbol's merge has changed.
  std::vector<uint64_t> queue_;
};

}  // namespace baton
