#include "services/http/kobold_generation.h"

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "router/router.h"
#include "router/sampling_params.h"
#include "router/served_model.h"
#include "services/http/errors.h"
#include "services/http/json_text.h"
#include "services/http/pending_call.h"

namespace baton {
namespace {

std::string FormatResults(std::span<const std::string> texts) {
  std::string json = R"({"results":)";
  AppendJsonArray(texts, json, [&json](const std::string& text) {
    json += R"({"text":)";
    AppendJsonString(text, json);
    json += '}';
  });
  return json + '}';
}

}  // namespace

// What a request shares with those that name its genkey. Safe from any thread.
class KoboldGenerations::Progress {
 public:
  Progress(std::function<void()> wake, int num_choices)
      : wake_(std::move(wake)), texts_(num_choices) {}

  void Append(const v1::Choice& choice) {
    const std::scoped_lock lock(mutex_);
    texts_.at(choice.index()) += choice.text();
  }

  std::string ResultsJson() const {
    const std::scoped_lock lock(mutex_);
    return FormatResults(texts_);
  }

  void Abort() {
    aborted_ = true;
    wake_();
  }
  bool aborted() const { return aborted_; }

 private:
  const std::function<void()> wake_;
  std::atomic<bool> aborted_ = false;
  mutable std::mutex mutex_;
  // By choice.
  std::vector<std::string> texts_;
};

// Has the router tokenize the text; if that is too long, the memory too; and then generate.
class KoboldGenerations::Response final : public PendingResponse {
 public:
  Response(KoboldGenerations& table, const HttpRequest& request, KoboldCall call, int budget,
           bool stream, std::shared_ptr<Progress> progress)
      : table_(table),
        request_id_(request.id),
        call_(std::move(call)),
        budget_(budget),
        stream_(stream),
        progress_(std::move(progress)),
        tokens_(std::make_shared<ResultSlot<v1::TokenizeResponse>>(request)),
        output_(std::make_shared<ResultSlot<v1::Completion>>(request)) {
    Tokenize(call_.memory + std::exchange(call_.prompt, {}));
  }

  ~Response() override {
    table_.Forget(call_.genkey, *progress_);
    // It was abandoned while being tokenized. Cancelled at once, it is counted and logged as such.
    if (!generation_ && !rejected_) Generate({});
  }

  bool Poll(HttpResponse& response) override {
    if (!progress_->aborted()) {
      const absl::StatusOr<bool> done = generation_ ? TakeOutput(response) : TakeTokens();
      if (!done.ok()) {
        Fail(WithKoboldName(done.status()), response);
        return true;
      }
      if (!*done) return false;
    }
    // Before the reply, so that its client can use the key again.
    table_.Forget(call_.genkey, *progress_);
    if (stream_) {
      OpenStream(response);
    } else {
      response.body = progress_->ResultsJson();
    }
    return true;
  }

 private:
  void Tokenize(std::string text) {
    v1::TokenizeRequest request;
    request.set_model(call_.request.model());
    request.set_text(std::move(text));
    table_.router_.Tokenize(std::move(request), tokens_->Sender());
  }

  // Always as a stream, since the genkey shows the text so far.
  void Generate(std::span<const int32_t> prompt) {
    call_.request.mutable_tokens()->mutable_ids()->Add(prompt.begin(), prompt.end());
    generation_.emplace(
        table_.router_.Generate(std::move(call_.request), Delivery::kStream, request_id_));
  }

  // These two return whether the response is complete.
  absl::StatusOr<bool> TakeTokens() {
    const std::optional<absl::StatusOr<v1::TokenizeResponse>> result = tokens_->Take();
    if (!result) return false;
    ABSL_RETURN_IF_ERROR(result->status());
    const std::span<const int32_t> ids = (*result)->token_ids();
    if (!long_text_.empty()) {
      ABSL_ASSIGN_OR_RETURN(const std::vector<int32_t> kept,
                            CutPrompt(call_, std::exchange(long_text_, {}), ids, budget_));
      Generate(kept);
    } else if (std::ssize(ids) <= budget_) {
      Generate(ids);
    } else {
      long_text_.assign(ids.begin(), ids.end());
      Tokenize(call_.memory);
      return false;
    }
    generation_->Next(output_->Sender());
    return false;
  }

  absl::StatusOr<bool> TakeOutput(HttpResponse& response) {
    const std::optional<absl::StatusOr<v1::Completion>> output = output_->Take();
    if (!output) return false;
    ABSL_RETURN_IF_ERROR(output->status());
    for (const v1::Choice& choice : (*output)->choices()) {
      progress_->Append(choice);
      if (!stream_ || choice.text().empty()) continue;
      OpenStream(response);
      response.body += "event: message\ndata: {\"token\":";
      AppendJsonString(choice.text(), response.body);
      response.body += "}\n\n";
    }
    if ((*output)->has_usage()) return true;
    generation_->Next(output_->Sender());
    return false;
  }

  void OpenStream(HttpResponse& response) {
    if (!std::exchange(streaming_, true)) MakeEventStream(response);
  }

  void Fail(const absl::Status& error, HttpResponse& response) {
    table_.Forget(call_.genkey, *progress_);
    rejected_ = !generation_;
    if (rejected_) table_.router_.CountRejection(error.code(), request_id_);
    if (streaming_) {
      absl::StrAppend(&response.body, "event: error\ndata: ", ErrorResponse(error).body, "\n\n");
    } else {
      response = ErrorResponse(error);
    }
  }

  KoboldGenerations& table_;
  const std::string request_id_;
  KoboldCall call_;
  const int budget_;
  const bool stream_;
  const std::shared_ptr<Progress> progress_;
  const std::shared_ptr<ResultSlot<v1::TokenizeResponse>> tokens_;
  const std::shared_ptr<ResultSlot<v1::Completion>> output_;
  // Its tokens, while the memory's are awaited.
  std::vector<int32_t> long_text_;
  std::optional<Generation> generation_;
  bool rejected_ = false;
  // Whether status 200 has gone out.
  bool streaming_ = false;
};

absl::StatusOr<std::unique_ptr<PendingResponse>> KoboldGenerations::Start(
    const HttpRequest& request, KoboldCall call, bool stream) {
  ABSL_ASSIGN_OR_RETURN(const std::shared_ptr<const ServedModel> model,
                        router_.FindModel(call.request.model()));
  ABSL_ASSIGN_OR_RETURN(const int budget, PromptBudget(call, model->card().max_model_len()));
  if (call.request.model().empty()) call.request.set_model(model->name());
  if (call.bans_default_bad_words) {
    const std::vector<int32_t> ids = DefaultBadWords(*model);
    call.request.mutable_sampling()->mutable_custom_token_bans()->Add(ids.begin(), ids.end());
  }
  // The router refuses any other number.
  const int num_choices = std::clamp(call.request.sampling().n(), 1, kMaxChoices);
  auto progress = std::make_shared<Progress>(request.wake, num_choices);
  if (!call.genkey.empty()) {
    const std::scoped_lock lock(mutex_);
    if (!open_.try_emplace(call.genkey, progress).second) {
      return absl::InvalidArgumentError("genkey belongs to a request that is still open");
    }
  }
  return std::make_unique<Response>(*this, request, std::move(call), budget, stream,
                                    std::move(progress));
}

std::string KoboldGenerations::ResultsJson(std::string_view genkey) {
  std::shared_ptr<const Progress> progress;
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = open_.find(genkey); found != open_.end()) progress = found->second;
  }
  return progress ? progress->ResultsJson() : FormatResults(std::vector<std::string>(1));
}

void KoboldGenerations::Abort(std::string_view genkey) {
  const std::scoped_lock lock(mutex_);
  if (const auto entry = open_.extract(genkey)) entry.mapped()->Abort();
}

void KoboldGenerations::Forget(std::string_view genkey, const Progress& progress) {
  const std::scoped_lock lock(mutex_);
  // After an abort, the key may be another request's.
  const auto found = open_.find(genkey);
  if (found != open_.end() && found->second.get() == &progress) open_.erase(found);
}

}  // namespace baton
