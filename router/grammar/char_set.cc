#include "router/grammar/char_set.h"

#include <algorithm>

namespace baton {

CharSet::CharSet(std::initializer_list<Run> runs) {
  for (const Run run : runs) Add(run);
}

void CharSet::Add(Run run) {
  const auto first =
      std::ranges::partition_point(runs_, [&](Run own) { return own.last + 1 < run.first; });
  auto end = first;
  for (; end != runs_.end() && end->first <= run.last + 1; ++end) {
    run = {std::min(run.first, end->first), std::max(run.last, end->last)};
  }
  runs_.insert(runs_.erase(first, end), run);
}

void CharSet::Add(const CharSet& other) {
  for (const Run run : other.runs_) Add(run);
}

CharSet CharSet::Complement() const {
  CharSet rest;
  char32_t next = 0;
  for (const Run run : runs_) {
    if (run.first > next) rest.runs_.push_back({next, run.first - 1});
    next = run.last + 1;
  }
  if (next <= kLastCodePoint) rest.runs_.push_back({next, kLastCodePoint});
  return rest;
}

CharSet CharSet::Without(const CharSet& other) const {
  CharSet excluded = Complement();
  excluded.Add(other);
  return excluded.Complement();
}

bool CharSet::Contains(Run run) const {
  const auto found =
      std::ranges::partition_point(runs_, [&](Run own) { return own.last < run.last; });
  return found != runs_.end() && found->first <= run.first;
}

}  // namespace baton
