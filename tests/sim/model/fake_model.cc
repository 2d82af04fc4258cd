#include "tests/sim/model/fake_model.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "kernels/sampling_noise.h"

namespace baton {
namespace {

constexpr int32_t kNoToken = -1;

uint64_t Embed(int32_t token, int position) { return SplitMix(token, position); }

int32_t Sample(uint64_t digest, uint64_t seed, int position) {
  return static_cast<int32_t>(SplitMix(digest, DrawKey(seed, position)) % kFakeVocabSize);
}

}  // namespace

std::vector<int32_t> ReferenceTokens(const SequenceRequest& request) {
  std::vector<int32_t> tokens = request.tokens;
  uint64_t second_layer = 0;
  uint64_t digest = 0;
  for (int position = 0; std::ssize(tokens) < request.max_length; ++position) {
    second_layer = SplitMix(second_layer, Embed(tokens[position], position));
    digest = SplitMix(digest, second_layer);
    if (position + 1 < std::ssize(tokens)) continue;
    tokens.push_back(Sample(digest, request.sampling.seed, position + 1));
    if (request.stop_tokens.contains(tokens.back())) break;
  }
  return tokens;
}

void FakeDrafter::Propose(std::span<Draft> drafts) {
  for (Draft& draft : drafts) {
    const Sequence& sequence = *draft.sequence;
    const int length = static_cast<int>(sequence.tokens.size());
    // It ignores stop tokens, so drafts run past them.
    const std::vector<int32_t> truth = ReferenceTokens({.tokens = sequence.tokens,
                                                        .max_length = length + draft.max_tokens,
                                                        .sampling = sequence.sampling});
    for (const int32_t token : std::span(truth).subspan(length)) {
      const uint64_t luck = SplitMix(0, ++num_guesses_) % 10;
      if (luck == 0) break;
      draft.tokens.push_back(luck == 1 ? (token + 1) % kFakeVocabSize : token);
    }
  }
}

SchedulerConfig FakeDrafter::Attach(SchedulerConfig config) {
  if (config.speculation.max_draft_tokens > 0) config.speculation.drafter = this;
  return config;
}

FakeDevice::FakeDevice(const SchedulerConfig& config, uint64_t encoding)
    : encoding_(encoding),
      rows_(config.max_num_seqs),
      blocks_(config.num_blocks),
      host_slots_(config.num_host_blocks) {}

absl::Status FakeDevice::Launch(const StepPlan& plan) {
  steps_.push_back({.copies = plan.copies});
  for (const StepEntry& entry : plan.entries) {
    const Sequence& sequence = *entry.sequence;
    Work work = {entry, sequence.id, sequence.row, sequence.sampling.seed, sequence.block_table};
    if (entry.admitted) work.admitted_tokens = sequence.tokens;
    work.draft.assign(plan.DraftOf(entry).begin(), plan.DraftOf(entry).end());
    steps_.back().work.push_back(std::move(work));
    ABSL_RETURN_IF_ERROR(CheckNoClash(steps_.back().work.back()));
  }
  return absl::OkStatus();
}

std::vector<int32_t> FakeDevice::RunOldestStep() {
  const Step step = std::move(steps_.front());
  steps_.pop_front();
  for (const TierCopy& copy : step.copies.spills) host_slots_.at(copy.slot) = block(copy.block);
  for (const TierCopy& copy : step.copies.restores) block(copy.block) = host_slots_.at(copy.slot);

  // Layer by layer over the whole batch, so an entry may read what a later one writes.
  for (const Work& work : step.work) {
    std::vector<int32_t>& row = rows_.at(work.row);
    if (work.entry.admitted) row = work.admitted_tokens;
    if (work.entry.samples) row.resize(std::max<size_t>(row.size(), work.end() + 1), kNoToken);
    std::ranges::copy(work.draft, row.begin() + work.entry.start + 1);
    for (int position = work.entry.start; position < work.end(); ++position) {
      FirstLayer(work, position) = Embed(row.at(position), position) ^ encoding_;
    }
  }
  for (const Work& work : step.work) {
    uint64_t digest = 0;
    for (int position = 0; position < work.end(); ++position) {
      digest = SplitMix(digest, FirstLayer(work, position) ^ encoding_);
      if (position >= work.entry.start) SecondLayer(work, position) = digest;
    }
  }
  std::vector<int32_t> tokens;
  for (const Work& work : step.work) {
    if (work.entry.num_samples() == 0) continue;
    uint64_t digest = 0;
    for (int position = 0; position < work.end(); ++position) {
      digest = SplitMix(digest, SecondLayer(work, position));
      if (position < work.end() - work.entry.num_samples()) continue;
      if (position < work.end() - work.entry.num_samples() + work.entry.num_scored) {
        tokens.push_back(rows_[work.row].at(position + 1));
        continue;
      }
      tokens.push_back(Sample(digest, work.seed, position + 1));
      rows_[work.row][position + 1] = tokens.back();
    }
  }
  return tokens;
}

bool FakeDevice::WillWrite(BlockId id) const {
  return std::ranges::any_of(steps_, [id](const Step& step) {
    return std::ranges::count(step.copies.restores, id, &TierCopy::block) > 0 ||
           std::ranges::any_of(step.work, [id](const Work& work) { return work.Writes(id); });
  });
}

bool FakeDevice::WillRead(BlockId id) const {
  const auto reads = [id](const Work& work) {
    return std::ranges::count(work.block_table, id) > 0;
  };
  return std::ranges::any_of(steps_, [&](const Step& step) {
    return std::ranges::count(step.copies.spills, id, &TierCopy::block) > 0 ||
           std::ranges::any_of(step.work, reads);
  });
}

bool FakeDevice::Work::Writes(BlockId block) const {
  for (int index = entry.start / kBlockSize; index * kBlockSize < end(); ++index) {
    if (block_table.at(index) == block) return true;
  }
  return false;
}

absl::Status FakeDevice::CheckNoClash(const Work& work) const {
  const auto written = [&work](BlockId block) { return work.Writes(block); };
  for (const Step& step : steps_) {
    const bool earlier = &step != &steps_.back();
    for (const Work& other : step.work) {
      if (other.id == work.id) continue;
      if (other.row == work.row || (earlier && std::ranges::any_of(other.block_table, written))) {
        return absl::InternalError(absl::StrCat(
            "sequence ", work.id, " takes a row or a block that ", other.id, " has in flight"));
      }
    }
  }
  return absl::OkStatus();
}

uint64_t& FakeDevice::FirstLayer(const Work& work, int position) {
  return block(work.block_table.at(position / kBlockSize)).first_layer[position % kBlockSize];
}

uint64_t& FakeDevice::SecondLayer(const Work& work, int position) {
  return block(work.block_table.at(position / kBlockSize)).second_layer[position % kBlockSize];
}

}  // namespace baton
