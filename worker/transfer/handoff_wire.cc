#include "worker/transfer/handoff_wire.h"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <utility>

namespace baton {
namespace {

class Writer {
 public:
  void Number(uint64_t value, int num_bytes) {
    for (int i = 0; i < num_bytes; ++i) bytes_.push_back(static_cast<char>(value >> (8 * i)));
  }
  void Count(size_t count) { Number(count, 4); }
  void String(std::string_view text) {
    Count(text.size());
    bytes_.append(text);
  }
  void Flag(bool flag) { Number(flag ? 1 : 0, 1); }
  void Heads(const HeadRange& heads) {
    Count(heads.first);
    Count(heads.count);
  }

  void operator()(const WireRequest& request) {
    String(request.reply_address);
    String(request.source_worker_id);
    String(request.identity.model());
    String(request.identity.dtype());
    String(request.identity.layout());
    Number(request.block_bytes, 8);
    Count(request.max_chunk_blocks);
    Count(request.hashes.size());
    for (const BlockHash& hash : request.hashes) {
      bytes_.append(hash.bytes.begin(), hash.bytes.end());
    }
    Heads(request.heads);
    Flag(request.whole_blocks);
    Flag(request.secondary);
  }
  void operator()(const WireCancel&) {}
  void operator()(const WireDestinationQueued&) {}
  void operator()(const WireOffer& offer) { Count(offer.num_blocks); }
  void operator()(const WireRefusal& refusal) { String(refusal.reason); }
  void operator()(const WireChunk& chunk) {
    Count(chunk.first_block);
    Count(chunk.num_blocks);
  }
  void operator()(const WireSeal& seal) { Count(seal.first_block); }
  void operator()(const WireSourceQueued&) {}

  std::string Take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

// After the first fault, whatever is read is of no account and complete() is false.
class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view Bytes(size_t count) {
    if (count > rest_.size()) {
      failed_ = true;
      return {};
    }
    const std::string_view bytes = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return bytes;
  }
  uint64_t Number(int num_bytes) {
    const std::string_view bytes = Bytes(num_bytes);
    uint64_t value = 0;
    for (size_t i = 0; i < bytes.size(); ++i) {
      value |= uint64_t{static_cast<uint8_t>(bytes[i])} << (8 * i);
    }
    return value;
  }
  int32_t Count() {
    const uint64_t value = Number(4);
    if (value <= std::numeric_limits<int32_t>::max()) return static_cast<int32_t>(value);
    failed_ = true;
    return 0;
  }
  std::string String() { return std::string(Bytes(Count())); }
  bool Flag() {
    const uint64_t value = Number(1);
    failed_ |= value > 1;
    return value == 1;
  }
  HeadRange Heads() { return {Count(), Count()}; }  // Braces evaluate left to right.

  bool failed() const { return failed_; }
  bool complete() const { return !failed_ && rest_.empty(); }

 private:
  std::string_view rest_;
  bool failed_ = false;
};

WireRequest ReadRequest(Reader& reader) {
  WireRequest request;
  request.reply_address = reader.String();
  request.source_worker_id = reader.String();
  request.identity.set_model(reader.String());
  request.identity.set_dtype(reader.String());
  request.identity.set_layout(reader.String());
  request.block_bytes = reader.Number(8);
  request.max_chunk_blocks = reader.Count();
  constexpr size_t kHashBytes = sizeof(BlockHash::bytes);
  const std::string_view hashes = reader.Bytes(reader.Count() * kHashBytes);
  request.hashes.resize(hashes.size() / kHashBytes);
  for (size_t i = 0; i < request.hashes.size(); ++i) {
    std::ranges::copy(hashes.substr(i * kHashBytes, kHashBytes), request.hashes[i].bytes.begin());
  }
  request.heads = reader.Heads();
  request.whole_blocks = reader.Flag();
  request.secondary = reader.Flag();
  return request;
}

std::optional<WireBody> ReadBody(Reader& reader, uint64_t kind) {
  switch (kind) {
    case 0:
      return ReadRequest(reader);
    case 1:
      return WireCancel{};
    case 2:
      return WireDestinationQueued{};
    case 3:
      return WireOffer{reader.Count()};
    case 4:
      return WireRefusal{reader.String()};
    case 5:
      return WireChunk{reader.Count(), reader.Count()};
    case 6:
      return WireSeal{reader.Count()};
    case 7:
      return WireSourceQueued{};
    default:
      return std::nullopt;
  }
}

}  // namespace

std::string EncodeWire(const WireMessage& message) {
  Writer writer;
  writer.Number(kWireVersion, 1);
  writer.Number(message.body.index(), 1);
  writer.Number(message.lease, 8);
  std::visit(writer, message.body);
  return writer.Take();
}

std::optional<WireMessage> DecodeWire(std::string_view bytes) {
  Reader reader(bytes);
  if (reader.Number(1) != kWireVersion) return std::nullopt;
  const uint64_t kind = reader.Number(1);
  const LeaseId lease = reader.Number(8);
  std::optional<WireBody> body = ReadBody(reader, kind);
  if (!body || !reader.complete()) return std::nullopt;
  return WireMessage{lease, *std::move(body)};
}

std::string EncodeRankAddresses(std::span<const RankAddress> ranks) {
  Writer writer;
  writer.Number(kWireVersion, 1);
  writer.Count(ranks.size());
  for (const RankAddress& rank : ranks) {
    writer.Heads(rank.heads);
    writer.String(rank.address);
  }
  return writer.Take();
}

std::vector<RankAddress> DecodeRankAddresses(std::string_view bytes) {
  Reader reader(bytes);
  if (reader.Number(1) != kWireVersion) return {};
  std::vector<RankAddress> ranks;
  for (int left = reader.Count(); left > 0 && !reader.failed(); --left) {
    ranks.push_back({reader.Heads(), reader.String()});
  }
  if (!reader.complete()) return {};
  return ranks;
}

}  // namespace baton
