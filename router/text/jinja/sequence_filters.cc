// The filters that iterate over their input.
#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "router/text/jinja/builtins.h"
#include "router/text/jinja/operators.h"
#include "router/text/jinja/printer.h"

namespace baton::jinja {
namespace {

// Follows a path such as "function.name" or "args.0". None is the empty path. `fallback`, if
// any, stands in wherever the path leads to nothing.
Result Follow(Value value, const Value& path, const Value* fallback, Budget& budget) {
  if (path.is_none()) return value;
  const Value dotted = ToString(path, budget);
  for (const std::string_view part : absl::StrSplit(dotted.view(), '.')) {
    int64_t index = 0;
    const Value key = absl::SimpleAtoi(part, &index) ? Value::Int(index) : Value::String(part);
    ABSL_ASSIGN_OR_RETURN(value, GetItem(value, key, budget));
    if (value.is_undefined() && fallback != nullptr) value = *fallback;
  }
  return value;
}

// What `path` leads to in each element of `input`.
absl::StatusOr<Items> Project(const Value& input, const Value& path, Budget& budget,
                              const Value* fallback = nullptr) {
  ABSL_ASSIGN_OR_RETURN(const Value all, Iterate(input, budget));
  Items projected;
  for (const Value& item : all.items()) {
    if (!budget.Spend(1)) return budget.status();
    ABSL_ASSIGN_OR_RETURN(projected.emplace_back(), Follow(item, path, fallback, budget));
  }
  return projected;
}

// Elements, each with the key by which it is compared.
using KeyedItems = std::vector<std::pair<Value, Value>>;

absl::StatusOr<KeyedItems> WithKeys(const Value& input, const Value& path, bool case_sensitive,
                                    Budget& budget) {
  ABSL_ASSIGN_OR_RETURN(const Value all, Iterate(input, budget));
  ABSL_ASSIGN_OR_RETURN(Items keys, Project(all, path, budget));
  KeyedItems keyed;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (!case_sensitive && keys[i].is_string()) {
      keys[i] = Value::String(ChangeCase(keys[i].text(), Case::kLower, budget));
    }
    keyed.emplace_back(std::move(keys[i]), all.items()[i]);
  }
  return keyed;
}

// A stable merge sort. Unlike the library's, it is safe with keys that fail to compare or are NaN.
absl::Status SortByKey(KeyedItems& items, bool reverse, Budget& budget) {
  if (items.size() < 2) return absl::OkStatus();
  KeyedItems right(items.begin() + std::ssize(items) / 2, items.end());
  KeyedItems left = std::exchange(items, {});
  left.resize(left.size() - right.size());
  ABSL_RETURN_IF_ERROR(SortByKey(left, reverse, budget));
  ABSL_RETURN_IF_ERROR(SortByKey(right, reverse, budget));
  auto a = left.begin();
  auto b = right.begin();
  while (a != left.end() && b != right.end()) {
    ABSL_ASSIGN_OR_RETURN(const bool right_first, reverse ? Less(a->first, b->first, budget)
                                                          : Less(b->first, a->first, budget));
    items.push_back(std::move(right_first ? *b++ : *a++));
  }
  items.insert(items.end(), a, left.end());
  items.insert(items.end(), b, right.end());
  return absl::OkStatus();
}

Result Sorted(const Value& input, const Value& path, bool case_sensitive, bool reverse,
              Budget& budget) {
  ABSL_ASSIGN_OR_RETURN(KeyedItems keyed, WithKeys(input, path, case_sensitive, budget));
  ABSL_RETURN_IF_ERROR(SortByKey(keyed, reverse, budget));
  Items sorted;
  for (auto& [key, item] : keyed) sorted.push_back(std::move(item));
  return Value::Sequence(Kind::kList, std::move(sorted), budget);
}

Result Sort(const Call& call) {
  return Sorted(call.self, call.Or(2, Value::None()), call.Flag(1), call.Flag(0), call.budget);
}

Result DictSort(const Call& call) {
  if (!call.self.is_dict()) return Unsupported("sort the items of", call.self);
  const std::string_view by = call.Has(1) ? call[1].view() : "key";
  if (by != "key" && by != "value") {
    return absl::InvalidArgumentError("dictsort() sorts by 'key' or by 'value'");
  }
  const Value pairs =
      Value::Sequence(Kind::kList, Pairs(call.self.dict(), call.budget), call.budget);
  return Sorted(pairs, Value::Int(by == "key" ? 0 : 1), call.Flag(0), call.Flag(2), call.budget);
}

template <bool kLargest>
Result Extreme(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const Value sorted, Sorted(call.self, call.Or(1, Value::None()),
                                                   call.Flag(0), kLargest, call.budget));
  return sorted.items().empty() ? Value() : sorted.items().front();
}

Result Unique(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const KeyedItems keyed,
                        WithKeys(call.self, call.Or(1, Value::None()), call.Flag(0), call.budget));
  Dict seen;
  Items unique;
  for (const auto& [key, item] : keyed) {
    seen.Set(key, {}, call.budget);
    if (seen.size() > unique.size()) unique.push_back(item);
  }
  return Value::Sequence(Kind::kGenerator, std::move(unique), call.budget);
}

Result Count(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const int64_t length, Length(call.self, call.budget));
  return Value::Int(length);
}

Result ToList(const Call& call) {
  if (call.self.kind() == Kind::kList) return call.self;
  ABSL_ASSIGN_OR_RETURN(const Value all, Iterate(call.self, call.budget));
  return Value::Sequence(Kind::kList, all.items(), call.budget);
}

Result ToItems(const Call& call) {
  if (call.self.is_undefined()) return Value::Sequence(Kind::kGenerator, {}, call.budget);
  if (!call.self.is_dict()) return Unsupported("take the items of", call.self);
  return Value::Sequence(Kind::kGenerator, Pairs(call.self.dict(), call.budget), call.budget);
}

template <bool kLast>
Result End(const Call& call) {
  if (call.self.is_string()) return GetItem(call.self, Value::Int(kLast ? -1 : 0), call.budget);
  if (kLast && call.self.kind() == Kind::kGenerator) return Unsupported("reverse", call.self);
  ABSL_ASSIGN_OR_RETURN(const Value all, Iterate(call.self, call.budget));
  if (all.items().empty()) return Value();
  return kLast ? all.items().back() : all.items().front();
}

Result Reverse(const Call& call) {
  if (call.self.is_string()) {
    return GetSlice(call.self, Value::None(), Value::None(), Value::Int(-1), call.budget);
  }
  ABSL_ASSIGN_OR_RETURN(const Value all, Iterate(call.self, call.budget));
  // Jinja makes a list of what it cannot walk backward.
  const Kind kind = call.self.kind() == Kind::kGenerator ? Kind::kList : Kind::kGenerator;
  return Value::Sequence(kind, Items(all.items().rbegin(), all.items().rend()), call.budget);
}

Result Join(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const Items parts,
                        Project(call.self, call.Or(1, Value::None()), call.budget));
  TextBuilder out(call.budget);
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0 && call.Has(0)) Print(call[0], out);
    Print(parts[i], out);
  }
  return Value::String(out.Finish());
}

Result Sum(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const Items terms,
                        Project(call.self, call.Or(0, Value::None()), call.budget));
  Value total = call.Or(1, Value::Int(0));
  for (size_t i = 0; i < terms.size() && call.budget.ok(); ++i) {
    ABSL_ASSIGN_OR_RETURN(total, Apply(Operator::kAdd, total, terms[i], call.budget));
  }
  return total;
}

Result Batch(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const Value all, Iterate(call.self, call.budget));
  const int64_t size = call[0].integer();
  if (size < 1) return absl::InvalidArgumentError("the size of a batch must be positive");
  const bool fills = call.Has(1) && !call[1].is_none();
  Items batches;
  for (auto next = all.items().begin(); next != all.items().end() && call.budget.ok();) {
    const auto end = next + std::min<int64_t>(size, all.items().end() - next);
    Items batch(std::exchange(next, end), end);
    while (fills && std::ssize(batch) < size && call.budget.Spend(1)) batch.push_back(call[1]);
    batches.push_back(Value::Sequence(Kind::kList, std::move(batch), call.budget));
  }
  return Value::Sequence(Kind::kGenerator, std::move(batches), call.budget);
}

// The arguments after the first `count`, which go on to another filter or a test.
Arguments Remaining(const Arguments& arguments, size_t count) {
  const auto first = arguments.positional.begin() + std::min(count, arguments.positional.size());
  return {Items(first, arguments.positional.end()), arguments.keywords};
}

// `map`, `select` and their kin take any false value, such as None, for an empty sequence.
Value OrEmpty(const Value& input) { return input.IsTrue() ? input : Value(); }

Result MapAttribute(const Call& call) {
  const Value* fallback = call.Has(1) && !call[1].is_none() ? &call[1] : nullptr;
  ABSL_ASSIGN_OR_RETURN(Items mapped, Project(OrEmpty(call.self), call[0], call.budget, fallback));
  return Value::Sequence(Kind::kGenerator, std::move(mapped), call.budget);
}

Result Map(const Call& call) {
  static constexpr Builtin kByAttribute{"map", "attribute default?", MapAttribute};
  const Items& positional = call.arguments.positional;
  if (positional.empty()) return Invoke(kByAttribute, call.self, call.arguments, call.context);
  if (!positional[0].is_string()) return Unsupported("name a filter with", positional[0]);
  const Arguments arguments = Remaining(call.arguments, 1);
  ABSL_ASSIGN_OR_RETURN(Items mapped, Project(OrEmpty(call.self), Value::None(), call.budget));
  for (Value& item : mapped) {
    ABSL_ASSIGN_OR_RETURN(item, ApplyFilter(positional[0].view(), item, arguments, call.context));
  }
  return Value::Sequence(Kind::kGenerator, std::move(mapped), call.budget);
}

// Keeps the elements whose test gives `keep`. The arguments are an attribute (if `by_attribute`),
// then optionally the name of a test and its own arguments.
Result Choose(const Call& call, bool by_attribute, bool keep) {
  const Items& positional = call.arguments.positional;
  const size_t test = by_attribute ? 1 : 0;
  if (positional.size() < test) return absl::InvalidArgumentError("the filter needs an attribute");
  const bool has_test = positional.size() > test;
  if (has_test && !positional[test].is_string()) {
    return Unsupported("name a test with", positional[test]);
  }
  const Arguments arguments = Remaining(call.arguments, test + 1);
  ABSL_ASSIGN_OR_RETURN(const KeyedItems keyed,
                        WithKeys(OrEmpty(call.self), by_attribute ? positional[0] : Value::None(),
                                 /*case_sensitive=*/true, call.budget));
  Items chosen;
  for (const auto& [key, item] : keyed) {
    Value verdict = key;
    if (has_test) {
      ABSL_ASSIGN_OR_RETURN(verdict,
                            ApplyTest(positional[test].view(), key, arguments, call.context));
    }
    if (verdict.IsTrue() == keep) chosen.push_back(item);
  }
  return Value::Sequence(Kind::kGenerator, std::move(chosen), call.budget);
}

constexpr Builtin kSequenceFilters[] = {
    {"batch", "linecount:int fill_with?", Batch},
    {"count", "", Count},
    {"dictsort", "case_sensitive? by:str? reverse?", DictSort},
    {"first", "", End<false>},
    {"items", "", ToItems},
    {"join", "d? attribute?", Join},
    {"last", "", End<true>},
    {"length", "", Count},
    {"list", "", ToList},
    {"map", "*", Map},
    {"max", "case_sensitive? attribute?", Extreme<true>},
    {"min", "case_sensitive? attribute?", Extreme<false>},
    {"reject", "*", [](const Call& call) { return Choose(call, false, false); }},
    {"rejectattr", "*", [](const Call& call) { return Choose(call, true, false); }},
    {"reverse", "", Reverse},
    {"select", "*", [](const Call& call) { return Choose(call, false, true); }},
    {"selectattr", "*", [](const Call& call) { return Choose(call, true, true); }},
    {"sort", "reverse? case_sensitive? attribute?", Sort},
    {"sum", "attribute? start?", Sum},
    {"unique", "case_sensitive? attribute?", Unique},
};

}  // namespace

const Builtin* FindSequenceFilter(std::string_view name) {
  return FindBuiltin(kSequenceFilters, name);
}

}  // namespace baton::jinja
