#include "router/beam_search.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <ranges>
#include <utility>

#include "proto/sampler_chain.h"

namespace baton {
namespace {

// A beam with one of its alternatives.
struct Candidate {
  int beam = 0;
  int rank = 0;
  double logprob = 0;
};

int NumAlternatives(const v1::SampledLogprobs& logprobs) {
  return std::min(logprobs.top_token_ids_size(), logprobs.top_logprobs_size());
}

// The token that it picks is not used.
v1::Sampler RankingSampler() {
  v1::Sampler sampler;
  sampler.set_top_p(1);
  sampler.set_repetition_penalty(1);
  sampler.set_logprobs(kMaxLogprobs);
  return sampler;
}

}  // namespace

BeamSearch::BeamSearch(const ChoicePlan& plan, Job job, ChoiceOutput text)
    : plan_(&plan), job_(std::move(job)) {
  job_.num_choices = 1;
  *job_.submit.mutable_sampler() = RankingSampler();
  beams_.push_back({.text = std::move(text)});
}

std::vector<Job> BeamSearch::Jobs() const {
  std::vector<Job> jobs;
  for (const Beam& beam : beams_) {
    std::vector<int32_t> tokens;
    for (const Node* node : PathTo(beam.node)) tokens.push_back(node->token_id);
    Job& job = jobs.emplace_back(job_);
    job.hashed_prompt.Append(tokens);
    job.submit.mutable_token_ids()->Add(tokens.begin(), tokens.end());
    job.submit.set_num_prompt_tokens(job.submit.token_ids_size());
    job.submit.set_max_tokens(1);
    if (length_ == 0 && plan_->prompt_logprobs.has_value()) {
      job.submit.mutable_sampler()->set_prompt_logprobs(*plan_->prompt_logprobs);
    }
  }
  return jobs;
}

bool BeamSearch::Advance(int beam, const v1::SequenceOutput& output) {
  if (length_ == 0) prompt_logprobs_ = output.prompt_logprobs();
  if (!output.logprobs().empty()) beams_[beam].next = output.logprobs(0);
  if (++num_answers_ < std::ssize(beams_)) return false;
  num_answers_ = 0;
  EndRound();
  return true;
}

std::vector<v1::SequenceOutput> BeamSearch::Results() const {
  std::vector<v1::SequenceOutput> results;
  for (const Ending& ending : endings_ | std::views::take(plan_->num_choices)) {
    v1::SequenceOutput& result = results.emplace_back();
    for (const Node* node : PathTo(ending.node)) {
      result.add_token_ids(node->token_id);
      if (plan_->logprobs.has_value()) *result.add_logprobs() = node->logprobs;
    }
    result.set_finish_reason(ending.reason);
    *result.mutable_prompt_logprobs() = prompt_logprobs_;
  }
  return results;
}

void BeamSearch::EndRound() {
  ++length_;
  std::vector<Candidate> candidates;
  for (int index = 0; index < std::ssize(beams_); ++index) {
    const Beam& beam = beams_[index];
    for (int rank = 0; rank < NumAlternatives(beam.next); ++rank) {
      const double logprob = beam.logprob + FiniteLogprob(beam.next.top_logprobs(rank));
      candidates.push_back({index, rank, logprob});
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::logprob);

  const int width = plan_->num_candidates;
  std::vector<Beam> survivors;
  for (int place = 0; place < std::ssize(candidates) && std::ssize(survivors) < width; ++place) {
    const auto [index, rank, logprob] = candidates[place];
    const Beam& beam = beams_[index];
    v1::SequenceOutput step;
    step.add_token_ids(beam.next.top_token_ids(rank));
    step.set_finish_reason(ReasonToEnd(step.token_ids(0)));
    ChoiceOutput text = beam.text;
    v1::Choice unused;
    text.Append(step, unused);
    if (!text.finished()) {
      survivors.push_back({AddNode(beam, rank), logprob, std::move(text)});
    } else if (place < width) {
      endings_.push_back({AddNode(beam, rank), Score(logprob), step.finish_reason()});
    }
  }
  beams_ = std::move(survivors);
  std::ranges::stable_sort(endings_, std::greater(), &Ending::score);
  if (std::ssize(endings_) > width) endings_.resize(width);
  if (!beams_.empty() && !CanImprove()) beams_.clear();
}

int BeamSearch::AddNode(const Beam& beam, int rank) {
  Node& node = nodes_.emplace_back(beam.node, beam.next.top_token_ids(rank));
  node.logprobs.set_logprob(beam.next.top_logprobs(rank));
  for (int i = 0; i < std::min(plan_->logprobs.value_or(0), NumAlternatives(beam.next)); ++i) {
    node.logprobs.add_top_token_ids(beam.next.top_token_ids(i));
    node.logprobs.add_top_logprobs(beam.next.top_logprobs(i));
  }
  return static_cast<int>(nodes_.size()) - 1;
}

v1::FinishReason BeamSearch::ReasonToEnd(int32_t token_id) const {
  if (std::ranges::count(job_.submit.stop_token_ids(), token_id) > 0) return v1::FINISH_REASON_STOP;
  return length_ < job_.submit.max_tokens() ? v1::FINISH_REASON_UNSPECIFIED
                                            : v1::FINISH_REASON_LENGTH;
}

double BeamSearch::Score(double logprob) const {
  return logprob / std::pow(length_, plan_->beam_search->length_penalty);
}

// A guess, where the penalty favours length: the best beam is scored as if it ended now.
bool BeamSearch::CanImprove() const {
  if (std::ssize(endings_) < plan_->num_candidates) return true;
  return !plan_->beam_search->early_stopping &&
         Score(beams_.front().logprob) > endings_.back().score;
}

std::vector<const BeamSearch::Node*> BeamSearch::PathTo(int node) const {
  std::vector<const Node*> path;
  for (; node != kPrompt; node = nodes_[node].parent) path.push_back(&nodes_[node]);
  std::ranges::reverse(path);
  return path;
}

}  // namespace baton
