// Steps and hand-offs as they travel between rank 0 and the other ranks. Pure.
#pragma once

#include <vector>

#include "worker/engine/executor.h"
#include "worker/group/messages.pb.h"
#include "worker/transfer/transfer_agent.h"

namespace baton {

void WriteStep(const StepCommand& step, ranks::Step& message);

// Refers to the message that it was made from.
class ReceivedStep {
 public:
  explicit ReceivedStep(const ranks::Step& message);
  ReceivedStep(const ReceivedStep&) = delete;
  ReceivedStep& operator=(const ReceivedStep&) = delete;

  const StepCommand& command() const { return command_; }

 private:
  TierCopies copies_;
  StepCommand command_;
};

void WriteFetch(const FetchOrder& order, ranks::Fetch& message);
// Gives the agent the command that a message holds.
void ApplyCommand(const ranks::TransferCommand& message, TransferCommands& agent);

void WriteEvent(const TransferEvent& event, ranks::TransferEvent& message);
TransferEvent ReadEvent(const ranks::TransferEvent& message);

}  // namespace baton
