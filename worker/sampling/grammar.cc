#include "worker/sampling/grammar.h"

#include <algorithm>
#include <list>
#include <mutex>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "proto/grammar.h"
#include "worker/sampling/xgrammar_hooks.h"
#include "xgrammar/compiler.h"
#include "xgrammar/matcher.h"

namespace baton {
namespace {

constexpr size_t kMaxCacheBytes = size_t{512} << 20;
constexpr size_t kMaxCacheEntries = 4096;
// A matcher saves up the second with each token, but never more than the first.
constexpr std::chrono::nanoseconds kMaxAllowance = std::chrono::seconds(1);
constexpr std::chrono::nanoseconds kAllowancePerToken = std::chrono::milliseconds(10);

// UTF-8 has no surrogates, which would be 0xED and then 0xA0 or above. XGrammar's negative classes
// let them through.
constexpr char kSurrogateLead = '\xED';
bool MayCompleteSurrogate(char byte) { return static_cast<uint8_t>(byte) >= 0xA0; }
bool HasSurrogate(std::string_view bytes) {
  return std::ranges::adjacent_find(bytes, [](char first, char second) {
           return first == kSurrogateLead && MayCompleteSurrogate(second);
         }) != bytes.end();
}

// XGrammar's messages quote the grammar, and may cut it inside a character.
std::string Printable(std::string_view message) {
  std::string text(message);
  std::ranges::replace_if(text, [](char byte) { return !absl::ascii_isprint(byte); }, '?');
  return text;
}

struct Tokens {
  xgrammar::TokenizerInfo info;
  // Those that may not follow a kSurrogateLead.
  std::vector<int32_t> surrogate_tails;
};

std::shared_ptr<const Tokens> IndexTokens(const v1::Vocabulary& vocabulary, int vocab_size) {
  std::vector<std::string> spellings(vocab_size);
  std::vector<int32_t> tails;
  for (int token = 0; token < std::min(vocab_size, vocabulary.tokens_size()); ++token) {
    const std::string& bytes = vocabulary.tokens(token);
    if (bytes.empty() || HasSurrogate(bytes)) continue;
    spellings[token] = bytes;
    if (MayCompleteSurrogate(bytes.front())) tails.push_back(token);
  }
  std::vector<int32_t> ends(vocabulary.end_token_ids().begin(), vocabulary.end_token_ids().end());
  std::erase_if(ends, [&](int32_t token) { return token < 0 || token >= vocab_size; });
  return std::make_shared<Tokens>(
      xgrammar::TokenizerInfo(spellings, xgrammar::VocabType::RAW, vocab_size, ends),
      std::move(tails));
}

class Matcher final : public GrammarMatcher {
 public:
  Matcher(xgrammar::GrammarMatcher matcher, std::shared_ptr<const Tokens> tokens)
      : matcher_(std::move(matcher)), tokens_(std::move(tokens)) {}

  absl::Status Accept(int32_t token) override {
    bool accepted = false;
    ABSL_RETURN_IF_ERROR(Run([&] { accepted = matcher_.AcceptToken(token); }));
    allowance_ = std::min(allowance_ + kAllowancePerToken, kMaxAllowance);
    last_token_ = token;
    if (accepted) return absl::OkStatus();
    return status_ = absl::InvalidArgumentError(
               "the output cannot go on: the grammar has a dead end, or bans leave no token that "
               "it allows");
  }

  absl::Status FillMasks(std::span<const int32_t> draft, std::span<uint32_t> masks) override {
    const size_t num_words = masks.size() / (1 + draft.size());
    return Run([&] {
      FillMask(last_token_, masks.first(num_words));
      int num_accepted = 0;
      for (const int32_t token : draft) {
        if (!matcher_.AcceptToken(token)) break;
        ++num_accepted;
        if (matcher_.IsTerminated()) break;
        FillMask(token, masks.subspan(num_accepted * num_words, num_words));
      }
      if (num_accepted > 0) matcher_.Rollback(num_accepted);
    });
  }

 private:
  absl::Status Run(absl::FunctionRef<void()> work) {
    if (!status_.ok()) return status_;
    absl::Status status = RunXgrammar(allowance_, work);
    if (status.ok()) return status;
    return status_ = absl::InvalidArgumentError(
               absl::IsDeadlineExceeded(status)
                   ? "the grammar takes too long for each token; make it less ambiguous, or lower "
                     "the limits of its repeats"
                   : absl::StrCat("the grammar has failed: ", Printable(status.message())));
  }

  void FillMask(std::optional<int32_t> previous, std::span<uint32_t> mask) {
    auto num_words = static_cast<int64_t>(mask.size());
    DLTensor tensor = {.data = mask.data(),
                       .device = {kDLCPU, 0},
                       .ndim = 1,
                       .dtype = xgrammar::GetBitmaskDLType(),
                       .shape = &num_words};
    matcher_.FillNextTokenBitmask(&tensor);
    if (!previous || !tokens_->info.GetDecodedVocab()[*previous].ends_with(kSurrogateLead)) return;
    for (const int32_t token : tokens_->surrogate_tails) mask[token / 32] &= ~(1U << (token % 32));
  }

  xgrammar::GrammarMatcher matcher_;
  const std::shared_ptr<const Tokens> tokens_;
  std::optional<int32_t> last_token_;
  std::chrono::nanoseconds allowance_ = kMaxAllowance;
  absl::Status status_;
};

}  // namespace

class GrammarCompiler::Impl {
 public:
  Impl(v1::Vocabulary vocabulary, int vocab_size, std::chrono::nanoseconds time_limit)
      : vocabulary_(std::move(vocabulary)), vocab_size_(vocab_size), time_limit_(time_limit) {}

  absl::StatusOr<std::unique_ptr<GrammarMatcher>> Match(const std::string& grammar,
                                                        std::span<const int32_t> output) {
    std::call_once(indexed_, [this] { tokens_ = IndexTokens(vocabulary_, vocab_size_); });
    const std::shared_ptr<Entry> entry = Find(grammar);
    std::call_once(entry->once, [&] { Compile(*entry); });
    ABSL_RETURN_IF_ERROR(entry->status);
    std::optional<xgrammar::GrammarMatcher> started;
    ABSL_RETURN_IF_ERROR(RunLimited([&] { started.emplace(entry->compiled.value()); }));
    auto matcher = std::make_unique<Matcher>(std::move(started).value(), tokens_);
    for (const int32_t token : output) ABSL_RETURN_IF_ERROR(matcher->Accept(token));
    return matcher;
  }

 private:
  struct Entry {
    std::string grammar;
    std::once_flag once;
    absl::Status status;
    std::optional<xgrammar::CompiledGrammar> compiled;
    size_t num_bytes = 0;  // Under the mutex.
  };
  using Entries = std::list<std::shared_ptr<Entry>>;

  std::shared_ptr<Entry> Find(const std::string& grammar) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = index_.find(grammar); found != index_.end()) {
      entries_.splice(entries_.begin(), entries_, found->second);
      return entries_.front();
    }
    size_t num_bytes = 0;
    for (const std::shared_ptr<Entry>& entry : entries_) num_bytes += entry->num_bytes;
    while (num_bytes > kMaxCacheBytes || entries_.size() >= kMaxCacheEntries) {
      num_bytes -= entries_.back()->num_bytes;
      index_.erase(entries_.back()->grammar);
      entries_.pop_back();
    }
    entries_.push_front(std::make_shared<Entry>(grammar));
    index_.emplace(entries_.front()->grammar, entries_.begin());
    return entries_.front();
  }

  // On this thread, and without XGrammar's own caches, which an interruption could leave broken.
  void Compile(Entry& entry) {
    size_t num_bytes = entry.grammar.size();
    entry.status = RunLimited([&] {
      xgrammar::GrammarCompiler compiler(tokens_->info, /*max_threads=*/1, /*cache_enabled=*/false);
      entry.compiled = compiler.CompileGrammar(entry.grammar, std::string(kGrammarStart));
      num_bytes += entry.compiled->MemorySizeBytes();
    });
    const std::scoped_lock lock(mutex_);
    entry.num_bytes = num_bytes;
  }

  absl::Status RunLimited(absl::FunctionRef<void()> work) const {
    std::chrono::nanoseconds allowance = time_limit_;
    absl::Status status = RunXgrammar(allowance, work);
    if (status.ok()) return status;
    const double seconds = std::chrono::duration<double>(time_limit_).count();
    return absl::InvalidArgumentError(
        absl::IsDeadlineExceeded(status)
            ? absl::StrCat("the grammar does not compile within the ", seconds,
                           " s of --grammar-timeout")
            : absl::StrCat("the grammar does not compile: ", Printable(status.message())));
  }

  const v1::Vocabulary vocabulary_;
  const int vocab_size_;
  const std::chrono::nanoseconds time_limit_;
  std::once_flag indexed_;
  std::shared_ptr<const Tokens> tokens_;

  std::mutex mutex_;
  Entries entries_;  // The most recently used first.
  absl::flat_hash_map<std::string_view, Entries::iterator> index_;
};

GrammarCompiler::GrammarCompiler(v1::Vocabulary vocabulary, int vocab_size,
                                 std::chrono::nanoseconds time_limit)
    : impl_(std::make_unique<Impl>(std::move(vocabulary), vocab_size, time_limit)) {}

GrammarCompiler::~GrammarCompiler() = default;

absl::StatusOr<std::unique_ptr<GrammarMatcher>> GrammarCompiler::Match(
    const std::string& grammar, std::span<const int32_t> output) {
  return impl_->Match(grammar, output);
}

}  // namespace baton
