#include "router/served_model.h"

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/util/message_differencer.h"
#include "router/sampling_params.h"

namespace baton {
namespace {

absl::Status CheckCard(const v1::ModelCard& card) {
  if (card.name().empty()) return absl::InvalidArgumentError("the model has no name");
  if (card.max_model_len() < 2 || card.vocab_size() < 1) {
    return absl::InvalidArgumentError(absl::StrCat("a model with max_model_len ",
                                                   card.max_model_len(), " and vocab_size ",
                                                   card.vocab_size(), " can generate nothing"));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::shared_ptr<const ServedModel>> ServedModel::Load(v1::ModelCard card) {
  ABSL_RETURN_IF_ERROR(CheckCard(card));
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Tokenizer> tokenizer, Tokenizer::Create(card.text()));
  std::shared_ptr<const ServedModel> model(new ServedModel(std::move(card), std::move(tokenizer)));
  // Otherwise requests would be refused for a value that they never sent.
  const absl::Status defaults = ResolveSampling({}, *model).status();
  if (defaults.ok()) return model;
  return absl::InvalidArgumentError(absl::StrCat("generation_config.json: ", defaults.message()));
}

ServedModel::ServedModel(v1::ModelCard card, std::unique_ptr<const Tokenizer> tokenizer)
    : card_(std::move(card)),
      tokenizer_(std::move(tokenizer)),
      chat_template_(ChatTemplate::Create(card_.text(), tokenizer_->named_special_tokens())),
      eos_token_ids_(card_.eos_token_ids().begin(), card_.eos_token_ids().end()) {
  if (!chat_template_.ok()) {
    LOG(WARNING) << "Model " << name() << " cannot chat: " << chat_template_.status().message();
  }
  if (const auto eos = tokenizer_->eos_token_id();
      eos.has_value() && std::ranges::count(eos_token_ids_, *eos) == 0) {
    eos_token_ids_.push_back(*eos);
  }
  // Such a token is never sampled, and a worker may refuse a sequence that names it.
  std::erase_if(eos_token_ids_, [this](int32_t id) { return id < 0 || id >= card_.vocab_size(); });
}

absl::StatusOr<RenderedChat> ServedModel::RenderChat(const v1::Conversation& conversation) const {
  if (!chat_template_.ok()) {
    return absl::InvalidArgumentError(
        absl::StrCat("model \"", name(), "\" cannot chat: ", chat_template_.status().message()));
  }
  return chat_template_->Render(conversation);
}

absl::Status ServedModel::CheckSameCard(const v1::ModelCard& card) const {
  google::protobuf::util::MessageDifferencer differencer;
  const google::protobuf::Descriptor& descriptor = *v1::ModelCard::descriptor();
  for (int i = 0; i < descriptor.field_count(); ++i) {
    const google::protobuf::FieldDescriptor* field = descriptor.field(i);
    if (differencer.CompareWithFields(card_, card, {field}, {field})) continue;
    return absl::FailedPreconditionError(
        absl::StrCat("model \"", name(), "\" is already served, and the model cards differ in `",
                     field->name(), "`; use the same files and flags, or another served name"));
  }
  return absl::OkStatus();
}

}  // namespace baton
