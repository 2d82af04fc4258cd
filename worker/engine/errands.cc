#include "worker/engine/errands.h"

#include <pthread.h>

#include <utility>

namespace baton {
namespace {

// So that a few slow grammars do not keep the others waiting.
constexpr size_t kNumThreads = 4;

}  // namespace

Errands::~Errands() {
  {
    const absl::MutexLock lock(mutex_);
    closed_ = true;
  }
  for (std::thread& thread : threads_) thread.join();
}

// Every router has made it from this worker's own model card, so the first serves them all.
void Errands::SetVocabulary(const v1::Vocabulary& vocabulary) {
  if (compiler_ != nullptr) return;
  compiler_ = std::make_unique<GrammarCompiler>(vocabulary, vocab_size_, grammar_time_limit_);
}

void Errands::MakeMatcher(MatcherOrder order) {
  Post([this, compiler = compiler_.get(), order = std::move(order)] {
    if (order.slot.expired()) return;
    MatcherMade made = {order.slot, absl::FailedPreconditionError(
                                        "a Submit with a grammar must follow a Vocabulary")};
    if (compiler != nullptr) made.matcher = compiler->Match(order.grammar, order.output);
    inbox_.Post(std::move(made));
  });
}

void Errands::LoadAdapter(std::string path) {
  Post([this, path = std::move(path)] { inbox_.Post(AdapterLoaded{adapter_source_.Load(path)}); });
}

void Errands::Post(absl::AnyInvocable<void() &&> errand) {
  while (threads_.size() < kNumThreads) threads_.emplace_back([this] { Run(); });
  const absl::MutexLock lock(mutex_);
  queue_.push_back(std::move(errand));
}

void Errands::Run() {
  pthread_setname_np(pthread_self(), "baton-errand");
  while (true) {
    absl::AnyInvocable<void() &&> errand;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(this, &Errands::HasWork));
      if (closed_) return;
      errand = std::move(queue_.front());
      queue_.pop_front();
    }
    std::move(errand)();
  }
}

}  // namespace baton
