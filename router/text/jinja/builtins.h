// What a template can call without defining it: global functions, filters, tests and methods.
// The tables are constant; a call runs on the thread that renders.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "router/text/jinja/budget.h"
#include "router/text/jinja/value.h"

namespace baton::jinja {

// The state of one rendering that built-ins may use.
struct Context {
  Budget budget;
  absl::Time now;
  // Owns every namespace until the rendering ends.
  std::deque<Dict> namespaces;
  // The template called raise_exception, so the failure is its own message to the client.
  bool raised = false;
};

struct Arguments {
  Items positional;
  // The names are strings.
  std::vector<std::pair<Value, Value>> keywords;
};

// One call of a built-in, with its arguments matched to its parameters.
struct Call {
  static constexpr size_t kMaxParameters = 4;

  bool Has(size_t parameter) const { return bound[parameter] != nullptr; }
  const Value& operator[](size_t parameter) const { return *bound[parameter]; }
  Value Or(size_t parameter, const Value& fallback) const {
    return Has(parameter) ? *bound[parameter] : fallback;
  }
  int64_t IntOr(size_t parameter, int64_t fallback) const {
    return Has(parameter) ? bound[parameter]->integer() : fallback;
  }
  bool Flag(size_t parameter) const { return Has(parameter) && bound[parameter]->IsTrue(); }

  Context& context;
  Budget& budget;
  // What is filtered or tested, or the object of a method.
  const Value& self;
  const Arguments& arguments;
  std::array<const Value*, kMaxParameters> bound{};
};

using Result = absl::StatusOr<Value>;

struct Builtin {
  std::string_view name;
  // Parameters, separated by spaces: "old:str new:str count:int?". The type (str or int) is checked
  // if given. `?` marks an optional parameter, for which None counts as absent if it has a type.
  // A lone "*" takes any arguments, in Call::arguments.
  std::string_view signature;
  Result (*function)(const Call& call);
};

Result Invoke(const Builtin& builtin, const Value& self, const Arguments& arguments,
              Context& context);

// Each gives null for an unknown name.
const Builtin* FindBuiltin(std::span<const Builtin> table, std::string_view name);
const Builtin* FindGlobal(std::string_view name);
const Builtin* FindTest(std::string_view name);
const Builtin* FindScalarFilter(std::string_view name);
const Builtin* FindSequenceFilter(std::string_view name);
const Builtin* FindStringMethod(std::string_view name);

// The method `name` bound to `self`, or an undefined value.
Value BindMethod(const Value& self, const Value& name);

Result ApplyFilter(std::string_view name, const Value& self, const Arguments& arguments,
                   Context& context);
Result ApplyTest(std::string_view name, const Value& self, const Arguments& arguments,
                 Context& context);

}  // namespace baton::jinja
