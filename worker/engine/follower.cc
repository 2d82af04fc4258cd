#include "worker/engine/follower.h"

#include <pthread.h>

#include <cstdint>
#include <cstring>
#include <optional>
#include <thread>
#include <utility>

#include "absl/log/check.h"
#include "absl/status/status_macros.h"
#include "worker/engine/rank_messages.h"
#include "worker/engine/rank_transport.h"
#include "worker/engine/startup.h"
#include "worker/group/rank_group.h"

namespace baton {
namespace {

class FollowerLoop final : public Follower {
 public:
  FollowerLoop(LoadedModel model, RankTransport transport, RankGroup& group)
      : group_(group),
        model_(std::move(model)),
        transport_(std::move(transport)),
        thread_([this] { Run(); }) {}

  ~FollowerLoop() override { thread_.join(); }

  void RequestDrain() override {
    ranks::Message message;
    message.set_drain(true);
    group_.Send(0, message);
  }

 private:
  // It only ever waits for steps that rank 0 has seen end, so it keeps as far ahead of its device
  // as rank 0 does.
  void Run() {
    pthread_setname_np(pthread_self(), "baton-follower");
    Executor& executor = *model_.executor;
    while (const std::optional<RankGroup::Received> received = group_.Receive()) {
      const ranks::Message& message = received->message;
      if (message.has_step()) {
        FinishUpTo(executor.num_launched() + 1 - kMaxStepsInFlight);
        executor.Launch(ReceivedStep(message.step()).command());
      } else if (message.has_slot_fill()) {
        executor.FillSlot(message.slot_fill().slot(), message.slot_fill().image());
        model_.backend->Synchronize();  // The message is about to go.
      } else if (message.has_masks()) {
        CHECK_EQ(message.masks().size(), executor.due_masks().size_bytes());
        std::memcpy(executor.due_masks().data(), message.masks().data(), message.masks().size());
        executor.LaunchSampling();
      } else if (message.has_command()) {
        FinishUpTo(message.command().after_steps());
        ApplyCommand(message.command(), *transport_.agent);
      }
    }
  }

  void FinishUpTo(int64_t num_steps) {
    Executor& executor = *model_.executor;
    while (executor.num_finished() < num_steps) {
      executor.oldest_step().Wait();
      executor.Finish();
      if (const absl::Status status = model_.collective->status(); !status.ok()) group_.End(status);
    }
  }

  RankGroup& group_;
  const LoadedModel model_;
  const RankTransport transport_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Follower>> Follower::Create(const EngineOptions& options,
                                                           std::unique_ptr<Backend> backend,
                                                           RankGroup& group) {
  ABSL_ASSIGN_OR_RETURN(LoadedModel model, LoadModel(options, std::move(backend), group));
  const auto forward = [&group](const TransferEvent& event) {
    ranks::Message message;
    WriteEvent(event, *message.mutable_event());
    group.Send(0, message);
  };
  ABSL_ASSIGN_OR_RETURN(RankTransport transport,
                        StartRankTransport(options, model, group, forward));
  return std::make_unique<FollowerLoop>(std::move(model), std::move(transport), group);
}

}  // namespace baton
