#include "router/active_request.h"

#include <algorithm>
#include <utility>

namespace baton {

ActiveRequest::ActiveRequest(Arrival arrival, std::shared_ptr<const ServedModel> model,
                             std::vector<PreparedPrompt> prompts, ReplyOptions options)
    : arrival_(std::move(arrival)),
      model_(std::move(model)),
      options_(std::move(options)),
      num_unstarted_(static_cast<int>(prompts.size())),
      num_unfinished_(num_unstarted_) {
  prompts_.reserve(prompts.size());
  for (int i = 0; i < std::ssize(prompts); ++i) {
    Prompt& prompt = prompts_.emplace_back(ChoiceGroup(
        model_->tokenizer(), options_, std::move(prompts[i]), i * options_.plan.num_choices));
    prompt.last_output_times.resize(options_.plan.num_candidates);
    prompt_tokens_ += prompt.choices.num_prompt_tokens();
    CollectJobs(i);
  }
}

DueJob ActiveRequest::TakeDueJob() {
  DueJob job = std::move(due_.front());
  due_.pop_front();
  return job;
}

absl::Status ActiveRequest::CheckOutput(SequenceIndex index,
                                        const v1::SequenceOutput& output) const {
  if (output.has_error()) {
    const auto code = static_cast<absl::StatusCode>(output.error().code());
    return {code == absl::StatusCode::kOk ? absl::StatusCode::kInternal : code,
            output.error().message()};
  }
  // A worker of an older version does not know the field.
  const Prompt& prompt = prompts_[index.prompt];
  if (options_.plan.prompt_logprobs.has_value() && !prompt.started &&
      output.prompt_logprobs_size() != prompt.choices.num_prompt_tokens() - 1) {
    return absl::InternalError("the worker did not report prompt_logprobs; it may be too old");
  }
  return absl::OkStatus();
}

bool ActiveRequest::Advance(SequenceIndex index, const v1::SequenceOutput& output,
                            double queue_seconds, TimePoint now, StepStats& step) {
  Prompt& prompt = prompts_[index.prompt];
  if (!first_token_.has_value()) {
    first_token_ = {.time_to_first_token = ToSeconds(now - arrival_.time),
                    .queue_time = queue_seconds + output.admission().queue_seconds()};
  }
  if (!std::exchange(prompt.started, true)) {
    // Later choices find the first one's prompt in the cache, which saved the caller nothing.
    first_token_->prompt_tokens += prompt.choices.num_prompt_tokens();
    first_token_->cached_tokens += output.admission().cached_tokens();
    --num_unstarted_;
  }

  const auto [num_tokens, ended] = prompt.choices.Advance(index.candidate, output);
  has_delta_ = true;
  step.generated_tokens += num_tokens;
  if (const auto last = std::exchange(prompt.last_output_times[index.candidate], now)) {
    const double gap = ToSeconds(now - *last);
    step.output_gaps.push_back(gap);
    decode_seconds_ += gap;
    decode_tokens_ += num_tokens;
  }
  if (!ended) return false;
  CollectJobs(index.prompt);
  if (prompt.choices.finished()) --num_unfinished_;
  return true;
}

v1::Completion ActiveRequest::TakeDelta() {
  v1::Completion delta;
  for (Prompt& prompt : prompts_) prompt.choices.MoveChoicesTo(delta);
  has_delta_ = false;
  if (finished()) {
    v1::Usage& usage = *delta.mutable_usage();
    usage.set_prompt_tokens(prompt_tokens_);
    usage.set_completion_tokens(NumOutputTokens());
    usage.set_cached_tokens(first_token_->cached_tokens);
  }
  return delta;
}

Outcome ActiveRequest::outcome() const {
  const bool any_cut_short = std::ranges::any_of(
      prompts_, [](const Prompt& prompt) { return prompt.choices.cut_short(); });
  return any_cut_short ? Outcome::kLength : Outcome::kStop;
}

RequestStats ActiveRequest::Stats(Outcome outcome, absl::StatusCode code, TimePoint now) const {
  RequestStats stats{.outcome = outcome,
                     .end_to_end_time = ToSeconds(now - arrival_.time),
                     .prompt_tokens = prompt_tokens_,
                     .generated_tokens = NumOutputTokens(),
                     .first_token = first_token_,
                     .code = code,
                     .request_id = arrival_.request_id,
                     .completion_id = arrival_.buffer->id()};
  if (decode_tokens_ > 0) stats.time_per_output_token = decode_seconds_ / decode_tokens_;
  return stats;
}

void ActiveRequest::CollectJobs(int prompt) {
  int candidate = 0;
  for (Job& job : prompts_[prompt].choices.TakeJobs()) {
    const int num_choices = job.num_choices;
    due_.push_back({std::move(job), {prompt, candidate}});
    candidate += num_choices;
  }
}

int ActiveRequest::NumOutputTokens() const {
  int count = 0;
  for (const Prompt& prompt : prompts_) count += prompt.choices.num_output_tokens();
  return count;
}

}  // namespace baton
