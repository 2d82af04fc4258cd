// The choices of one prompt: the jobs that workers run for them, and what becomes of the outputs.
// Each sequence is a choice, or the best few are, or they are the rounds of a beam search. One
// thread at a time.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "baton/v1/inference.pb.h"
#include "baton/v1/worker.pb.h"
#include "router/beam_search.h"
#include "router/choice_output.h"
#include "router/dispatch/dispatcher.h"
#include "router/prepare.h"
#include "router/text/tokenizer.h"

namespace baton {

class ChoiceGroup {
 public:
  struct Effect {
    // Those of the output that were used.
    int num_tokens = 0;
    // Whether this output ended its sequence. The worker may not know.
    bool ended = false;
  };

  // `tokenizer` and `options` must outlive this. Its choices are numbered from `first_index`.
  ChoiceGroup(const Tokenizer& tokenizer, const ReplyOptions& options, PreparedPrompt prompt,
              int first_index);

  // The jobs that have become due. Their sequences, in order, are candidates 0, 1 and so on.
  std::vector<Job> TakeJobs();
  Effect Advance(int candidate, const v1::SequenceOutput& output);
  // Adds what its choices have gained since the last call. If they are chosen among candidates,
  // only once it has finished.
  void MoveChoicesTo(v1::Completion& completion);

  bool finished() const { return num_unfinished_ == 0; }
  // Whether a choice has ended by its length.
  bool cut_short() const;
  int num_prompt_tokens() const { return static_cast<int>(prompt_.size()); }
  // Of every candidate that was sampled, but only of the beams that are returned.
  int num_output_tokens() const { return num_output_tokens_; }

 private:
  struct Sequence {
    ChoiceOutput output;
    v1::Choice delta;
    bool started = false;
    bool has_delta = false;
  };

  ChoiceOutput NewOutput() const;
  int Append(const v1::SequenceOutput& output, Sequence& sequence);
  void AdvanceBeam(int beam, const v1::SequenceOutput& output);
  void KeepBest();

  const Tokenizer* tokenizer_;
  const ReplyOptions* options_;
  std::vector<int32_t> prompt_;
  std::string echo_;
  int first_index_;
  std::vector<Job> due_;
  std::optional<BeamSearch> beam_search_;
  // The candidates, and in the end the choices.
  std::vector<Sequence> sequences_;
  int num_unfinished_;
  int num_output_tokens_ = 0;
};

}  // namespace baton
