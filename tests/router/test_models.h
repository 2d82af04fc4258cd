// Model cards small enough to reason about by hand.
#pragma once

#include <string>

#include "absl/log/check.h"
#include "baton/v1/worker.pb.h"
#include "google/protobuf/text_format.h"

namespace baton {

template <typename Message>
Message ParseMessage(const std::string& text) {
  Message message;
  CHECK(google::protobuf::TextFormat::ParseFromString(text, &message)) << text;
  return message;
}

inline constexpr int kByteModelEos = 256;

// A token below 256 is the byte of that value.
inline v1::ModelCard ByteModelCard() {
  return ParseMessage<v1::ModelCard>(R"pb(
    name: "bytes"
    max_model_len: 64
    vocab_size: 300
    eos_token_ids: 256
    text { chat_template: "{% for m in messages %}{{ m.role }}:{{ m.content }};{% endfor %}" }
  )pb");
}

// Both its tokenizer and its template add <s>. The card names another end token than the tokenizer.
inline v1::ModelCard BosModelCard() {
  auto card = ParseMessage<v1::ModelCard>(R"pb(
    name: "bos"
    max_model_len: 64
    vocab_size: 10
    eos_token_ids: [ 9, 50256 ]
  )pb");
  card.mutable_text()->set_tokenizer_json(R"({
    "added_tokens": [
      {"id": 0, "content": "<s>", "special": true, "normalized": false},
      {"id": 1, "content": "</s>", "special": true, "normalized": false}],
    "post_processor": {
      "type": "TemplateProcessing",
      "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}},
                 {"Sequence": {"id": "A", "type_id": 0}}],
      "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}}},
    "decoder": {"type": "Fuse"},
    "model": {"type": "BPE", "merges": [],
              "vocab": {"<s>": 0, "</s>": 1, "a": 2, "<": 3, "/": 4, "s": 5, ">": 6}}})");
  card.mutable_text()->set_tokenizer_config_json(R"({"bos_token": "<s>", "eos_token": "</s>"})");
  card.mutable_text()->set_chat_template("{{ bos_token }}{{ messages[0].content }}{{ eos_token }}");
  return card;
}

}  // namespace baton
