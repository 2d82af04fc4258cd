#include "router/text/token_table.h"

#include <optional>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "router/text/unicode.h"

namespace baton {
namespace {

// The byte that a piece such as "<0x0A>" stands for.
std::optional<std::string> FromBytePiece(std::string_view piece) {
  if (piece.size() != 6 || !piece.starts_with("<0x") || !piece.ends_with('>')) return std::nullopt;
  std::string byte;
  if (!absl::HexStringToBytes(piece.substr(3, 2), &byte)) return std::nullopt;
  return byte;
}

std::string DecodePiece(const DecoderSpec& decoder, std::string piece, std::string_view space) {
  for (const auto& [from, to] : decoder.replacements) absl::StrReplaceAll({{from, to}}, &piece);
  if (!decoder.space_marker.empty()) absl::StrReplaceAll({{decoder.space_marker, space}}, &piece);
  std::optional<std::string> bytes;
  if (decoder.bytes == DecoderSpec::Bytes::kFallback) bytes = FromBytePiece(piece);
  if (decoder.bytes == DecoderSpec::Bytes::kAlphabet) bytes = FromByteAlphabet(piece);
  if (bytes.has_value()) return *std::move(bytes);
  if (decoder.space_before_each_token) piece.insert(0, 1, ' ');
  return piece;
}

}  // namespace

absl::StatusOr<TokenTable> TokenTable::Create(const BpeSpec& bpe,
                                              std::span<const AddedToken> added_tokens,
                                              const DecoderSpec& decoder) {
  TokenTable table;
  table.decoder_ = decoder;
  table.entries_.reserve(bpe.vocabulary.size() + added_tokens.size());
  const auto set = [&](int32_t id, const std::string& piece, bool special) {
    if (id < 0 || id >= kMaxSize) {
      return absl::InvalidArgumentError(
          absl::StrCat("the id of \"", piece, "\" must be 0 to ", kMaxSize - 1, ", not ", id));
    }
    if (id >= table.size()) table.entries_.resize(id + 1);
    Entry& entry = table.entries_[id];
    entry.bytes = DecodePiece(decoder, piece, " ");
    entry.opening_bytes =
        decoder.first_token_drops_marker ? DecodePiece(decoder, piece, "") : entry.bytes;
    entry.special = special;
    entry.known = true;
    return absl::OkStatus();
  };
  for (const auto& [piece, id] : bpe.vocabulary) {
    if (table.Find(id) != nullptr) {
      return absl::InvalidArgumentError(absl::StrCat("two pieces have the id ", id));
    }
    ABSL_RETURN_IF_ERROR(set(id, piece, /*special=*/false));
  }
  for (const AddedToken& token : added_tokens) {
    ABSL_RETURN_IF_ERROR(set(token.id, token.content, token.special));
  }
  return table;
}

}  // namespace baton
