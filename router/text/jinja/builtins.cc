// Argument matching, the global functions, and the methods of lists, dicts and loops.
#include "router/text/jinja/builtins.h"

#include <algorithm>
#include <ctime>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "router/text/jinja/printer.h"

namespace baton::jinja {
namespace {

absl::Status BadCall(const Builtin& builtin, std::string_view problem) {
  return absl::InvalidArgumentError(absl::StrCat(builtin.name, "() ", problem));
}

absl::Status Bind(const Builtin& builtin, Call& call) {
  const auto& [positional, keywords] = call.arguments;
  size_t index = 0;
  size_t num_matched = 0;
  for (std::string_view name : absl::StrSplit(builtin.signature, ' ', absl::SkipEmpty())) {
    const bool optional = absl::ConsumeSuffix(&name, "?");
    const bool wants_string = absl::ConsumeSuffix(&name, ":str");
    const bool wants_integer = absl::ConsumeSuffix(&name, ":int");
    const Value* value = index < positional.size() ? &positional[index] : nullptr;
    for (const auto& [keyword, argument] : keywords) {
      if (value == nullptr && keyword.view() == name) value = &argument;
    }
    if (value == nullptr) {
      if (!optional) return BadCall(builtin, absl::StrCat("needs the argument '", name, "'"));
    } else {
      ++num_matched;
      if ((wants_string && !value->is_string()) || (wants_integer && !value->is_integer())) {
        if (!optional || !value->is_none()) {
          return Unsupported(absl::StrCat("give ", builtin.name, "() as '", name, "'"), *value);
        }
        value = nullptr;
      }
    }
    call.bound.at(index++) = value;
  }
  if (num_matched < positional.size() + keywords.size()) {
    return BadCall(builtin, "was given an argument that it does not take");
  }
  return absl::OkStatus();
}

Result Range(const Call& call) {
  const __int128_t start = call.Has(1) ? call[0].integer() : 0;
  const __int128_t stop = call.IntOr(1, call[0].integer());
  const int64_t step = call.IntOr(2, 1);
  if (step == 0) return absl::InvalidArgumentError("the step of range() must not be zero");
  const __int128_t count = (stop - start + step - (step > 0 ? 1 : -1)) / step;
  if (const int64_t limit = call.budget.limits().max_range; count > limit) {
    return absl::InvalidArgumentError(absl::StrCat("range() has more than ", limit, " elements"));
  }
  Items items;
  for (__int128_t i = 0; i < count; ++i) {
    items.push_back(Value::Int(static_cast<int64_t>(start + i * step)));
  }
  return Value::Sequence(Kind::kRange, std::move(items), call.budget);
}

Result MakeDict(const Call& call) {
  const auto& [positional, keywords] = call.arguments;
  if (positional.size() > 1) {
    return absl::InvalidArgumentError("a dict is made of at most one positional argument");
  }
  Dict dict;
  if (!positional.empty() && positional[0].is_dict()) {
    dict = positional[0].dict();
  } else if (!positional.empty()) {
    ABSL_ASSIGN_OR_RETURN(const Value pairs, Iterate(positional[0], call.budget));
    for (const Value& pair : pairs.items()) {
      if (!pair.has_items() || pair.items().size() != 2) {
        return Unsupported("take a key and a value from", pair);
      }
      dict.Set(pair.items()[0], pair.items()[1], call.budget);
    }
  }
  for (const auto& [name, value] : keywords) dict.Set(name, value, call.budget);
  return Value::Mapping(std::move(dict), call.budget);
}

Result MakeNamespace(const Call& call) {
  ABSL_ASSIGN_OR_RETURN(const Value attributes, MakeDict(call));
  return Value::Namespace(&call.context.namespaces.emplace_back(attributes.dict()));
}

Result RaiseException(const Call& call) {
  call.context.raised = true;
  return absl::InvalidArgumentError(ToString(call[0], call.budget).view());
}

Result StrftimeNow(const Call& call) {
  // A field width in the format could ask for any amount of memory.
  constexpr size_t kMaxBytes = 1024;
  const std::tm local = absl::ToTM(call.context.now, absl::LocalTimeZone());
  std::string text(kMaxBytes, '\0');
  text.resize(std::strftime(text.data(), kMaxBytes, std::string(call[0].view()).c_str(), &local));
  if (text.empty() && call[0].IsTrue()) {
    return absl::InvalidArgumentError("the format of strftime_now() is too long");
  }
  call.budget.SpendBytes(kMaxBytes);
  const bool typed = !call[0].text().typed_ranges().empty();
  return Value::String(Text(std::move(text), typed ? Origin::kTyped : Origin::kTemplate));
}

Result DictGet(const Call& call) {
  const Value* value = call.self.dict().Find(call[0], call.budget);
  return value != nullptr ? *value : call.Or(1, Value::None());
}

Result DictItems(const Call& call) {
  return Value::Sequence(Kind::kView, Pairs(call.self.dict(), call.budget), call.budget);
}

template <Value Dict::Entry::* kPart>
Result DictColumn(const Call& call) {
  Items column;
  for (const Dict::Entry& entry : call.self.dict().entries()) column.push_back(entry.*kPart);
  return Value::Sequence(Kind::kView, std::move(column), call.budget);
}

// What cannot change needs no copy.
Result Copy(const Call& call) { return call.self; }

Result ListIndex(const Call& call) {
  const Items& items = call.self.items();
  for (size_t i = 0; i < items.size(); ++i) {
    if (Equal(items[i], call[0], call.budget)) return Value::Int(static_cast<int64_t>(i));
  }
  return absl::InvalidArgumentError("index() did not find the value in the list");
}

Result ListCount(const Call& call) {
  return Value::Int(std::ranges::count_if(
      call.self.items(), [&](const Value& item) { return Equal(item, call[0], call.budget); }));
}

Result LoopCycle(const Call& call) {
  const Items& choices = call.arguments.positional;
  if (choices.empty()) return absl::InvalidArgumentError("cycle() needs an argument");
  return choices[call.self.integer() % choices.size()];
}

constexpr Builtin kGlobals[] = {
    {"dict", "*", MakeDict},
    {"namespace", "*", MakeNamespace},
    {"raise_exception", "message", RaiseException},
    {"range", "start:int stop:int? step:int?", Range},
    {"strftime_now", "format:str", StrftimeNow},
};

// An entry without a function is one that the sandbox forbids.
constexpr Builtin kDictMethods[] = {
    {"copy", "", Copy},
    {"get", "key default?", DictGet},
    {"items", "", DictItems},
    {"keys", "", DictColumn<&Dict::Entry::first>},
    {"values", "", DictColumn<&Dict::Entry::second>},
    {"clear"},
    {"pop"},
    {"popitem"},
    {"setdefault"},
    {"update"},
};

constexpr Builtin kListMethods[] = {
    {"copy", "", Copy},
    {"count", "value", ListCount},
    {"index", "value", ListIndex},
    {"append"},
    {"clear"},
    {"extend"},
    {"insert"},
    {"pop"},
    {"remove"},
    {"reverse"},
    {"sort"},
};

constexpr Builtin kLoopMethods[] = {{"cycle", "*", LoopCycle}};

const Builtin* FindMethod(const Value& self, std::string_view name) {
  if (self.is_dict()) return FindBuiltin(kDictMethods, name);
  if (self.is_string()) return FindStringMethod(name);
  if (self.has_subscripts()) return FindBuiltin(kListMethods, name);
  return self.kind() == Kind::kLoop ? FindBuiltin(kLoopMethods, name) : nullptr;
}

}  // namespace

Result Invoke(const Builtin& builtin, const Value& self, const Arguments& arguments,
              Context& context) {
  if (!context.budget.Spend(1)) return context.budget.status();
  Call call{context, context.budget, self, arguments};
  if (builtin.signature != "*") {
    ABSL_RETURN_IF_ERROR(Bind(builtin, call));
  }
  return builtin.function(call);
}

const Builtin* FindBuiltin(std::span<const Builtin> table, std::string_view name) {
  const auto found = std::ranges::find(table, name, &Builtin::name);
  return found == table.end() ? nullptr : &*found;
}

const Builtin* FindGlobal(std::string_view name) { return FindBuiltin(kGlobals, name); }

Value BindMethod(const Value& self, const Value& name) {
  const Builtin* method = FindMethod(self, name.view());
  if (method == nullptr) return Value::Undefined(name);
  if (method->function == nullptr) return Value::Undefined(name, Kind::kForbidden);
  return Value::Function(*method, self);
}

Result ApplyFilter(std::string_view name, const Value& self, const Arguments& arguments,
                   Context& context) {
  const Builtin* filter = FindScalarFilter(name);
  if (filter == nullptr) filter = FindSequenceFilter(name);
  if (filter == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("there is no filter '", name, "'"));
  }
  return Invoke(*filter, self, arguments, context);
}

Result ApplyTest(std::string_view name, const Value& self, const Arguments& arguments,
                 Context& context) {
  const Builtin* test = FindTest(name);
  if (test == nullptr) {
    return absl::InvalidArgumentError(absl::StrCat("there is no test '", name, "'"));
  }
  return Invoke(*test, self, arguments, context);
}

}  // namespace baton::jinja
