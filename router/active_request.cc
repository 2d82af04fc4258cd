#include "router/active_request.h"

#include <algorithm>
#include <utility>

namespace baton {

ActiveRequest::ActiveRequest(Arrival arrival, std::shared_ptr<const ServedModel> model,
                             const Job& job, OutputOptions options)
    : arrival_(std::move(arrival)),
      model_(std::move(model)),
      options_(std::move(options)),
      num_unfinished_(job.num_choices),
      prompt_tokens_(job.submit.num_prompt_tokens()) {
  choices_.reserve(job.num_choices);
  for (int index = 0; index < job.num_choices; ++index) {
    choices_.push_back({ChoiceOutput(model_->tokenizer(), options_, job.submit.token_ids())});
    // Puts them in index order, whichever advances first.
    if (arrival_.delivery == Delivery::kWhole) delta_.add_choices()->set_index(index);
  }
}

void ActiveRequest::AddQueueTime(std::chrono::steady_clock::duration time) {
  router_queue_seconds_ += ToSeconds(time);
}

bool ActiveRequest::Advance(int index, const v1::SequenceOutput& output, TimePoint now,
                            StepStats& step) {
  Choice& choice = choices_[index];
  if (choice.output.finished()) return true;
  if (!first_token_.has_value()) {
    // Later choices find the first one's prompt in the cache, which saved the caller nothing.
    first_token_ = {.time_to_first_token = ToSeconds(now - arrival_.time),
                    .queue_time = router_queue_seconds_ + output.admission().queue_seconds(),
                    .prompt_tokens = prompt_tokens_,
                    .cached_tokens = output.admission().cached_tokens()};
  }

  const int num_tokens = choice.output.Append(output, FindOrAddChoice(delta_, index));
  generated_tokens_ += num_tokens;
  step.generated_tokens += num_tokens;
  if (choice.last_output_time.has_value()) {
    const double gap = ToSeconds(now - *choice.last_output_time);
    step.output_gaps.push_back(gap);
    decode_seconds_ += gap;
    decode_tokens_ += num_tokens;
  }
  choice.last_output_time = now;

  if (choice.output.finished()) --num_unfinished_;
  return choice.output.finished();
}

v1::Completion ActiveRequest::TakeDelta() {
  if (finished()) {
    v1::Usage& usage = *delta_.mutable_usage();
    usage.set_prompt_tokens(prompt_tokens_);
    usage.set_completion_tokens(generated_tokens_);
    usage.set_cached_tokens(first_token_->cached_tokens);
  }
  return std::exchange(delta_, {});
}

Outcome ActiveRequest::outcome() const {
  const bool any_cut_short = std::ranges::any_of(choices_, [](const Choice& choice) {
    return choice.output.finish_reason() == v1::FINISH_REASON_LENGTH;
  });
  return any_cut_short ? Outcome::kLength : Outcome::kStop;
}

RequestStats ActiveRequest::Stats(Outcome outcome, absl::StatusCode code, TimePoint now) const {
  RequestStats stats{.outcome = outcome,
                     .end_to_end_time = ToSeconds(now - arrival_.time),
                     .prompt_tokens = prompt_tokens_,
                     .generated_tokens = generated_tokens_,
                     .first_token = first_token_,
                     .code = code,
                     .request_id = arrival_.request_id,
                     .completion_id = arrival_.buffer->id()};
  if (decode_tokens_ > 0) stats.time_per_output_token = decode_seconds_ / decode_tokens_;
  return stats;
}

}  // namespace baton
