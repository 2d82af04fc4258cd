#include "router/text/bpe.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace baton {
namespace {

constexpr std::string_view kSpaceMarker = "\u2581";

}  // namespace

absl::StatusOr<Bpe> Bpe::Create(const BpeSpec& spec, std::span<const AddedToken> added_tokens,
                                bool map_bytes) {
  Bpe bpe;
  bpe.map_bytes_ = map_bytes;
  bpe.fuse_unk_ = spec.fuse_unk;
  for (const AddedToken& token : added_tokens) {
    if (token.special) bpe.special_ids_.insert(token.id);
  }
  ABSL_RETURN_IF_ERROR(bpe.IndexCharacters(spec));
  ABSL_RETURN_IF_ERROR(bpe.IndexMerges(spec));
  bpe.IndexWholeWords(spec);
  return bpe;
}

absl::Status Bpe::IndexCharacters(const BpeSpec& spec) {
  const auto find = [&](std::string_view piece) {
    const auto entry = spec.vocabulary.find(piece);
    return entry == spec.vocabulary.end() ? kNoToken : entry->second;
  };
  low_character_ids_.fill(kNoToken);
  for (const auto& [piece, id] : spec.vocabulary) {
    if (piece.empty()) continue;
    size_t size = 0;
    const char32_t code_point = NextCodePoint(piece, size);
    if (size != piece.size()) continue;
    (code_point < kByteAlphabetEnd ? low_character_ids_[code_point] : character_ids_[code_point]) =
        id;
  }
  for (int byte = 0; byte < 256; ++byte) {
    byte_ids_[byte] = spec.byte_fallback ? find(absl::StrFormat("<0x%02X>", byte)) : kNoToken;
  }
  if (!spec.unk_token.has_value()) return absl::OkStatus();
  unk_id_ = find(*spec.unk_token);
  // A vocabulary that spells bytes has no use for it, and some name one that they lack.
  if (unk_id_ != kNoToken || spec.byte_fallback || map_bytes_) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("unk_token \"", *spec.unk_token, "\" is not in the vocabulary"));
}

absl::Status Bpe::IndexMerges(const BpeSpec& spec) {
  cut_at_space_markers_ =
      !map_bytes_ && !spec.ignore_merges && spec.vocabulary.contains(kSpaceMarker);
  merges_.reserve(spec.merges.size());
  uint32_t index = 0;
  for (const auto& [left, right] : spec.merges) {
    const std::string joined = left + right;
    const std::array<std::string_view, 3> pieces = {left, right, joined};
    std::array<int32_t, 3> ids{};
    for (size_t i = 0; i < pieces.size(); ++i) {
      const auto entry = spec.vocabulary.find(pieces[i]);
      if (entry == spec.vocabulary.end()) {
        return absl::InvalidArgumentError(absl::StrCat("merges[", index, "] needs \"", pieces[i],
                                                       "\", which is not in the vocabulary"));
      }
      ids[i] = entry->second;
    }
    const uint32_t rank = spec.merge_ranks.empty() ? index : spec.merge_ranks[index];
    merges_[PairKey(ids[0], ids[1])] = {rank, ids[2]};
    ++index;
    if (right.starts_with(kSpaceMarker) && !left.ends_with(kSpaceMarker)) {
      cut_at_space_markers_ = false;
    }
  }
  return absl::OkStatus();
}

void Bpe::IndexWholeWords(const BpeSpec& spec) {
  Encoder encoder(*this, /*allow_special=*/true);
  std::vector<int32_t> ids;
  whole_words_.reserve(spec.vocabulary.size());
  for (const auto& [piece, id] : spec.vocabulary) {
    if (!spec.ignore_merges) {
      ids.clear();
      encoder.MergePieces(piece, ids);
      if (ids.size() != 1 || ids.front() != id) continue;
    }
    std::optional<std::string> word = map_bytes_ ? FromByteAlphabet(piece) : piece;
    if (word.has_value()) whole_words_.emplace(*std::move(word), id);
  }
}

int32_t Bpe::CharacterId(char32_t code_point) const {
  if (code_point < kByteAlphabetEnd) return low_character_ids_[code_point];
  const auto entry = character_ids_.find(code_point);
  return entry == character_ids_.end() ? kNoToken : entry->second;
}

void Bpe::Encoder::Encode(std::string_view word, std::vector<int32_t>& ids) {
  if (!bpe_.cut_at_space_markers_) return EncodePart(word, ids);
  while (!word.empty()) {
    size_t markers_end = 0;
    while (word.substr(markers_end).starts_with(kSpaceMarker)) markers_end += kSpaceMarker.size();
    const std::string_view part = word.substr(0, word.find(kSpaceMarker, markers_end));
    EncodePart(part, ids);
    word.remove_prefix(part.size());
  }
}

void Bpe::Encoder::EncodePart(std::string_view part, std::vector<int32_t>& ids) {
  const auto whole = bpe_.whole_words_.find(part);
  if (whole != bpe_.whole_words_.end() && IsAllowed(whole->second)) {
    ids.push_back(whole->second);
  } else if (bpe_.map_bytes_) {
    mapped_.clear();
    AppendInByteAlphabet(part, mapped_);
    MergePieces(mapped_, ids);
  } else {
    MergePieces(part, ids);
  }
}

void Bpe::Encoder::MergePieces(std::string_view text, std::vector<int32_t>& ids) {
  SplitIntoSymbols(text);
  if (symbols_.empty()) return;
  symbols_.back().next = -1;
  for (int32_t position = 0; position < std::ssize(symbols_); ++position) QueueMerge(position);

  while (!queue_.empty()) {
    std::ranges::pop_heap(queue_, std::greater());
    const auto rank = static_cast<uint32_t>(queue_.back() >> 32);
    const auto position = static_cast<int32_t>(queue_.back());
    queue_.pop_back();
    Symbol& left = symbols_[position];
    if (left.id == kNoToken || left.merge.id == kNoToken || left.merge.rank != rank) continue;

    Symbol& right = symbols_[left.next];
    left.id = left.merge.id;
    left.next = right.next;
    right.id = kNoToken;
    if (left.next >= 0) symbols_[left.next].previous = position;
    if (left.previous >= 0) QueueMerge(left.previous);
    QueueMerge(position);
  }
  for (int32_t position = 0; position >= 0; position = symbols_[position].next) {
    ids.push_back(symbols_[position].id);
  }
}

void Bpe::Encoder::SplitIntoSymbols(std::string_view text) {
  symbols_.clear();
  // As in `tokenizers`, an unknown character waits here even while byte pieces pass it.
  bool unk_pending = false;
  for (size_t next = 0; next < text.size();) {
    const size_t begin = next;
    const int32_t id = bpe_.CharacterId(NextCodePoint(text, next));
    if (id != kNoToken) {
      if (std::exchange(unk_pending, false)) AddSymbol(bpe_.unk_id_);
      AddSymbol(id);
    } else if (!AddByteSymbols(text.substr(begin, next - begin)) && bpe_.unk_id_ != kNoToken) {
      if (unk_pending && !bpe_.fuse_unk_) AddSymbol(bpe_.unk_id_);
      unk_pending = true;
    }
  }
  if (unk_pending) AddSymbol(bpe_.unk_id_);
}

bool Bpe::Encoder::AddByteSymbols(std::string_view character) {
  for (const unsigned char byte : character) {
    if (bpe_.byte_ids_[byte] == kNoToken) return false;
  }
  for (const unsigned char byte : character) AddSymbol(bpe_.byte_ids_[byte]);
  return true;
}

void Bpe::Encoder::AddSymbol(int32_t id) {
  const auto position = static_cast<int32_t>(symbols_.size());
  symbols_.push_back({.id = id, .previous = position - 1, .next = position + 1});
}

void Bpe::Encoder::QueueMerge(int32_t position) {
  Symbol& symbol = symbols_[position];
  symbol.merge.id = kNoToken;
  if (symbol.next < 0) return;
  const auto entry = bpe_.merges_.find(PairKey(symbol.id, symbols_[symbol.next].id));
  if (entry == bpe_.merges_.end() || !IsAllowed(entry->second.id)) return;
  symbol.merge = entry->second;
  queue_.push_back(uint64_t{symbol.merge.rank} << 32 | static_cast<uint32_t>(position));
  std::ranges::push_heap(queue_, std::greater());
}

}  // namespace baton
