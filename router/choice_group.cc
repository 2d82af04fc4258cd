#include "router/choice_group.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace baton {
namespace {

// OpenAI's measure for best_of. A sum would favour whichever candidate is shortest.
double MeanLogprob(const v1::Choice& choice) {
  double sum = 0;
  for (const v1::PositionLogprobs& position : choice.logprobs()) sum += position.chosen().logprob();
  return sum / std::max(1, choice.logprobs_size());
}

}  // namespace

ChoiceGroup::ChoiceGroup(const Tokenizer& tokenizer, const ReplyOptions& options,
                         PreparedPrompt prompt, int first_index)
    : tokenizer_(&tokenizer),
      options_(&options),
      prompt_(prompt.job.submit.token_ids().begin(), prompt.job.submit.token_ids().end()),
      echo_(std::move(prompt.echo)),
      first_index_(first_index),
      num_unfinished_(options.plan.num_candidates) {
  if (options.plan.beam_search.has_value()) {
    beam_search_.emplace(options.plan, std::move(prompt.job), NewOutput());
    due_ = beam_search_->Jobs();
  } else {
    sequences_.assign(options.plan.num_candidates, {NewOutput()});
    due_.push_back(std::move(prompt.job));
  }
}

std::vector<Job> ChoiceGroup::TakeJobs() { return std::exchange(due_, {}); }

ChoiceGroup::Effect ChoiceGroup::Advance(int candidate, const v1::SequenceOutput& output) {
  if (beam_search_.has_value()) {
    AdvanceBeam(candidate, output);
    return {.num_tokens = output.token_ids_size(), .ended = true};
  }
  Sequence& sequence = sequences_[candidate];
  if (sequence.output.finished()) return {};
  const Effect effect{.num_tokens = Append(output, sequence), .ended = sequence.output.finished()};
  if (effect.ended && --num_unfinished_ == 0) KeepBest();
  return effect;
}

void ChoiceGroup::MoveChoicesTo(v1::Completion& completion) {
  for (int i = 0; i < std::ssize(sequences_); ++i) {
    if (!std::exchange(sequences_[i].has_delta, false)) continue;
    v1::Choice& choice = *completion.add_choices();
    choice.Swap(&sequences_[i].delta);
    choice.set_index(first_index_ + i);
  }
}

bool ChoiceGroup::cut_short() const {
  return std::ranges::any_of(sequences_, [](const Sequence& sequence) {
    return sequence.output.finish_reason() == v1::FINISH_REASON_LENGTH;
  });
}

ChoiceOutput ChoiceGroup::NewOutput() const {
  return {*tokenizer_, options_->output, options_->chat, prompt_};
}

int ChoiceGroup::Append(const v1::SequenceOutput& output, Sequence& sequence) {
  sequence.has_delta = true;
  if (!std::exchange(sequence.started, true)) {
    sequence.delta.set_text(echo_);
    AddPromptLogprobs(*tokenizer_, prompt_, output, sequence.delta);
  }
  if (options_->plan.prompt_only) {
    sequence.output.Finish(v1::FINISH_REASON_LENGTH, sequence.delta);
    return 0;
  }
  const int num_tokens = sequence.output.Append(output, sequence.delta);
  num_output_tokens_ += num_tokens;
  return num_tokens;
}

void ChoiceGroup::AdvanceBeam(int beam, const v1::SequenceOutput& output) {
  if (!beam_search_->Advance(beam, output)) return;
  due_ = beam_search_->Jobs();
  if (!beam_search_->finished()) return;
  for (const v1::SequenceOutput& result : beam_search_->Results()) {
    Append(result, sequences_.emplace_back(NewOutput()));
  }
  num_unfinished_ = 0;
}

void ChoiceGroup::KeepBest() {
  const ChoicePlan& plan = options_->plan;
  if (plan.num_candidates == plan.num_choices) return;
  std::vector<std::pair<double, Sequence*>> ranked;
  ranked.reserve(sequences_.size());
  for (Sequence& sequence : sequences_) ranked.emplace_back(MeanLogprob(sequence.delta), &sequence);
  std::ranges::stable_sort(ranked, std::greater(), [](const auto& entry) { return entry.first; });
  std::vector<Sequence> best;
  for (int i = 0; i < plan.num_choices; ++i) {
    best.push_back(std::move(*ranked[i].second));
    if (!plan.logprobs.has_value()) best.back().delta.clear_logprobs();
  }
  sequences_ = std::move(best);
}

}  // namespace baton
