// Beam search for one prompt, by the rules of transformers. Workers know nothing of it: in each
// round every beam is a job for one token and its likeliest alternatives, and the prefix cache
// spares all but the beam's last block. One thread at a time.
#pragma once

#include <cstdint>
#include <vector>

#include "baton/v1/worker.pb.h"
#include "router/choice_output.h"
#include "router/choice_plan.h"
#include "router/dispatch/dispatcher.h"

namespace baton {

class BeamSearch {
 public:
  // `job` is what sampling would run, and `text` a choice that has no tokens yet. `plan` must
  // outlive this.
  BeamSearch(const ChoicePlan& plan, Job job, ChoiceOutput text);

  // The jobs of the round that is due, by beam.
  std::vector<Job> Jobs() const;
  // Takes the output of a beam's job. True if that has ended the round.
  bool Advance(int beam, const v1::SequenceOutput& output);

  bool finished() const { return beams_.empty(); }
  // The best n, best first, each as if a worker had sent it in one piece.
  std::vector<v1::SequenceOutput> Results() const;

 private:
  static constexpr int kPrompt = -1;

  // A token, in the tree of all that were kept.
  struct Node {
    int parent = kPrompt;
    int32_t token_id = 0;
    v1::SampledLogprobs logprobs;
  };

  struct Beam {
    int node = kPrompt;
    double logprob = 0;
    // Finds its stop strings.
    ChoiceOutput text;
    // What may follow it, once its job has answered.
    v1::SampledLogprobs next;
  };

  struct Ending {
    int node = kPrompt;
    double score = 0;
    v1::FinishReason reason = v1::FINISH_REASON_UNSPECIFIED;
  };

  void EndRound();
  int AddNode(const Beam& beam, int rank);
  v1::FinishReason ReasonToEnd(int32_t token_id) const;
  double Score(double logprob) const;
  bool CanImprove() const;
  std::vector<const Node*> PathTo(int node) const;

  const ChoicePlan* plan_;
  Job job_;
  std::vector<Node> nodes_;
  // Both best first, and no more than the width.
  std::vector<Beam> beams_;
  std::vector<Ending> endings_;
  // Of every beam, in tokens.
  int length_ = 0;
  int num_answers_ = 0;
  google::protobuf::RepeatedPtrField<v1::SampledLogprobs> prompt_logprobs_;
};

}  // namespace baton
