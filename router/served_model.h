// A model as the router knows it, built from the card that a worker sent: its tokenizer, chat
// template, end tokens and limits. Immutable: any number of threads may share one.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/text/chat_template.h"
#include "router/text/tokenizer.h"

namespace baton {

class ServedModel {
 public:
  // Parses the tokenizer, so it is slow. A chat template that does not compile fails only chats.
  static absl::StatusOr<std::shared_ptr<const ServedModel>> Load(v1::ModelCard card);

  const std::string& name() const { return card_.name(); }
  const v1::ModelCard& card() const { return card_; }
  const Tokenizer& tokenizer() const { return *tokenizer_; }
  // The card's and the tokenizer's.
  const std::vector<int32_t>& eos_token_ids() const { return eos_token_ids_; }

  absl::StatusOr<RenderedChat> RenderChat(const v1::Conversation& conversation) const;

  // FAILED_PRECONDITION, naming the first part that differs, unless `card` is this model's.
  absl::Status CheckSameCard(const v1::ModelCard& card) const;

 private:
  ServedModel(v1::ModelCard card, std::unique_ptr<const Tokenizer> tokenizer);

  v1::ModelCard card_;
  std::unique_ptr<const Tokenizer> tokenizer_;
  absl::StatusOr<ChatTemplate> chat_template_;
  std::vector<int32_t> eos_token_ids_;
};

}  // namespace baton
