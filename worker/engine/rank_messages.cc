#include "worker/engine/rank_messages.h"

#include <algorithm>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>

#include "absl/functional/overload.h"
#include "worker/group/rank_group.h"

namespace baton {
namespace {

using Numbers = google::protobuf::RepeatedField<int32_t>;

void WriteCopies(std::span<const TierCopy> copies, Numbers& numbers) {
  for (const TierCopy& copy : copies) {
    numbers.Add(copy.block);
    numbers.Add(copy.slot);
  }
}

std::vector<TierCopy> ReadCopies(const Numbers& numbers) {
  std::vector<TierCopy> copies;
  for (int i = 0; i + 1 < numbers.size(); i += 2) copies.push_back({numbers[i], numbers[i + 1]});
  return copies;
}

std::string WriteHashes(std::span<const BlockHash> hashes) {
  return {reinterpret_cast<const char*>(hashes.data()), hashes.size_bytes()};
}

std::vector<BlockHash> ReadHashes(std::string_view bytes) {
  std::vector<BlockHash> hashes(bytes.size() / sizeof(BlockHash));
  for (size_t i = 0; i < hashes.size(); ++i) {
    std::copy_n(bytes.begin() + i * sizeof(BlockHash), sizeof(BlockHash), hashes[i].bytes.begin());
  }
  return hashes;
}

FetchOrder ReadFetch(LeaseId lease, const ranks::Fetch& message) {
  FetchOrder order = {.lease = lease,
                      .peer_worker_id = message.peer_worker_id(),
                      .peer_address = message.peer_address(),
                      .hashes = ReadHashes(message.hashes()),
                      .blocks = {message.blocks().begin(), message.blocks().end()},
                      .secondary = message.secondary()};
  if (message.num_heads() > 0) order.heads = {message.first_head(), message.num_heads()};
  return order;
}

}  // namespace

void WriteStep(const StepCommand& step, ranks::Step& message) {
  WriteCopies(step.spills, *message.mutable_spills());
  WriteCopies(step.restores, *message.mutable_restores());
  for (const auto& [row, tokens, position] : step.uploads) {
    ranks::Step::Upload& upload = *message.add_uploads();
    upload.set_row(row);
    upload.set_position(position);
    upload.mutable_tokens()->Assign(tokens.begin(), tokens.end());
  }
  message.set_num_tokens(step.shape.num_tokens);
  message.set_num_seqs(step.shape.num_seqs);
  message.set_num_decode_seqs(step.shape.num_decode_seqs);
  message.set_num_logit_rows(step.shape.num_logit_rows);
  message.set_num_adapter_tiles(step.shape.num_adapter_tiles);
  message.set_num_samples(step.num_samples);
  message.set_inputs(
      std::string_view(reinterpret_cast<const char*>(step.inputs.data()), step.inputs.size()));
  message.set_biases_offset(step.sampling.biases);
  message.set_token_sets_offset(step.sampling.token_sets);
  message.set_chains_offset(step.sampling.chains);
  message.set_num_chains(step.sampling.num_chains);
  message.set_num_masks(step.sampling.num_masks);
}

ReceivedStep::ReceivedStep(const ranks::Step& message)
    : copies_{.spills = ReadCopies(message.spills()), .restores = ReadCopies(message.restores())},
      command_{.spills = copies_.spills,
               .restores = copies_.restores,
               .shape = {.num_tokens = message.num_tokens(),
                         .num_seqs = message.num_seqs(),
                         .num_decode_seqs = message.num_decode_seqs(),
                         .num_logit_rows = message.num_logit_rows(),
                         .num_adapter_tiles = message.num_adapter_tiles()},
               .num_samples = message.num_samples(),
               .inputs = std::as_bytes(std::span(message.inputs())),
               .sampling = {.biases = message.biases_offset(),
                            .token_sets = message.token_sets_offset(),
                            .chains = message.chains_offset(),
                            .num_chains = message.num_chains(),
                            .num_masks = message.num_masks()}} {
  for (const ranks::Step::Upload& upload : message.uploads()) {
    command_.uploads.push_back({upload.row(), upload.tokens(), upload.position()});
  }
}

void WriteFetch(const FetchOrder& order, ranks::Fetch& message) {
  message.set_peer_worker_id(order.peer_worker_id);
  message.set_peer_address(order.peer_address);
  message.set_hashes(WriteHashes(order.hashes));
  message.mutable_blocks()->Assign(order.blocks.begin(), order.blocks.end());
  message.set_secondary(order.secondary);
  if (!order.heads) return;
  message.set_first_head(order.heads->first);
  message.set_num_heads(order.heads->count);
}

void ApplyCommand(const ranks::TransferCommand& message, TransferCommands& agent) {
  if (message.has_fetch()) {
    agent.Fetch(ReadFetch(message.lease(), message.fetch()));
  } else if (message.has_pinned()) {
    const Numbers& blocks = message.pinned().blocks();
    agent.Pinned(message.lease(), {blocks.begin(), blocks.end()});
  } else {
    agent.Cancel(message.lease());
  }
}

void WriteEvent(const TransferEvent& event, ranks::TransferEvent& message) {
  message.set_lease(std::visit([](const auto& kind) { return kind.lease; }, event));
  std::visit(absl::Overload{
                 [&](const PinBlocks& pin) { message.set_pin_hashes(WriteHashes(pin.hashes)); },
                 [&](const UnpinBlocks& unpin) { message.set_unpin_num_sent(unpin.num_sent); },
                 [&](const FetchDone& done) {
                   ranks::FetchDone& written = *message.mutable_fetch_done();
                   written.set_num_blocks(done.num_blocks);
                   *written.mutable_status() = ToOutcome(done.status);
                   written.set_seconds(done.seconds);
                 },
             },
             event);
}

TransferEvent ReadEvent(const ranks::TransferEvent& message) {
  if (message.has_pin_hashes()) return PinBlocks{message.lease(), ReadHashes(message.pin_hashes())};
  if (message.has_unpin_num_sent()) return UnpinBlocks{message.lease(), message.unpin_num_sent()};
  const ranks::FetchDone& done = message.fetch_done();
  return FetchDone{message.lease(), done.num_blocks(), FromOutcome(done.status()), done.seconds()};
}

}  // namespace baton
