// The values of a template, which behave as Python's do in Jinja's immutable sandbox. Copies are
// cheap and share their contents. Of what is shared only a namespace ever changes, and it stays
// within one rendering, so threads may share all other values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "router/text/jinja/budget.h"
#include "router/text/jinja/text.h"

namespace baton::jinja {

class Dict;
class Value;
struct Builtin;
struct Macro;

using Items = std::vector<Value>;

enum class Kind : uint8_t {
  kUndefined,
  // Undefined too: a method such as list.append, which the sandbox hides.
  kForbidden,
  kNone,
  kBool,
  kInt,
  kFloat,
  kString,
  // A string marked safe, which HTML-escapes whatever `+` joins to it.
  kMarkup,
  kList,
  kTuple,
  kRange,
  // What dict.keys, values and items give: it has a length but no subscripts.
  kView,
  // What filters such as `select` give: it is always true, and has no length.
  kGenerator,
  kDict,
  kNamespace,
  kLoop,
  kMacro,
  kFunction,
};

class Value {
 public:
  // Undefined, with no name to blame.
  Value() = default;

  // `name` is what was looked for, and shows in errors.
  static Value Undefined(const Value& name, Kind kind = Kind::kUndefined);
  static Value None() { return Value(Kind::kNone); }
  static Value Bool(bool value);
  static Value Int(int64_t value);
  static Value Float(double value);
  // An integer beyond int64_t. It prints exactly and computes as a float.
  static Value LargeInt(uint64_t value);
  static Value String(Text text, Kind kind = Kind::kString);
  static Value String(std::string_view text) { return String(Text(std::string(text))); }
  // `kind` is kList to kGenerator.
  static Value Sequence(Kind kind, Items items, Budget& budget);
  static Value Mapping(Dict dict, Budget& budget);
  // Does not own `attributes`, so that a namespace which holds itself leaks nothing.
  static Value Namespace(Dict* attributes);
  // The `loop` variable at element `index` of `sequence`.
  static Value Loop(const Value& sequence, size_t index);
  static Value Closure(std::shared_ptr<const Macro> macro);
  // A global function, or a method bound to `self`.
  static Value Function(const Builtin& builtin, const Value& self);

  Kind kind() const { return kind_; }
  bool is_undefined() const { return kind_ <= Kind::kForbidden; }
  bool is_none() const { return kind_ == Kind::kNone; }
  // True and False are integers too.
  bool is_integer() const { return kind_ == Kind::kBool || kind_ == Kind::kInt; }
  bool is_number() const { return is_integer() || kind_ == Kind::kFloat; }
  bool is_string() const { return kind_ == Kind::kString || kind_ == Kind::kMarkup; }
  bool is_dict() const { return kind_ == Kind::kDict; }
  bool has_items() const { return kind_ >= Kind::kList && kind_ <= Kind::kGenerator; }
  bool has_subscripts() const { return kind_ >= Kind::kList && kind_ <= Kind::kRange; }
  // Whether text() may be called: for a string, a large integer, or an undefined value's name.
  bool has_text() const { return kind_ <= Kind::kMarkup && object_ != nullptr; }

  // Each needs a value of its kind. A loop has items(), and its index as integer().
  int64_t integer() const { return integer_; }
  double number() const { return is_integer() ? static_cast<double>(integer_) : float_; }
  const Text& text() const { return *static_cast<const Text*>(object_.get()); }
  std::string_view view() const { return text().view(); }
  const Items& items() const { return *static_cast<const Items*>(object_.get()); }
  const Dict& dict() const { return *static_cast<const Dict*>(object_.get()); }
  Dict& attributes() const { return *attributes_; }
  const Macro& macro() const { return *static_cast<const Macro*>(object_.get()); }
  const Builtin& builtin() const { return *builtin_; }
  const Value& self() const { return *static_cast<const Value*>(object_.get()); }

  // Appends a string to a string, or a list to a list, at the cost of `tail` alone. Returns false
  // and does nothing for other kinds, or if another value shares this one's contents.
  bool AppendInPlace(const Value& tail, Budget& budget);

  bool IsTrue() const;
  // Python's `is`.
  bool IsSameAs(const Value& other) const;
  // Python's name for the type.
  std::string_view TypeName() const;

 private:
  explicit Value(Kind kind, std::shared_ptr<const void> object = nullptr)
      : kind_(kind), object_(std::move(object)) {}

  // `*this`, or an empty list if it is nested too deeply.
  Value CheckDepth(Budget& budget) &&;

  Kind kind_ = Kind::kUndefined;
  // Levels of values within this one. It bounds the recursion that compares and frees them.
  int depth_ = 0;
  union {
    int64_t integer_ = 0;
    double float_;
    Dict* attributes_;
    const Builtin* builtin_;
  };
  std::shared_ptr<const void> object_;
};

// Keeps its keys in the order of insertion, and finds a string key in constant time.
class Dict {
 public:
  using Entry = std::pair<Value, Value>;

  // Null if absent.
  const Value* Find(std::string_view key) const;
  const Value* Find(const Value& key, Budget& budget) const;
  void Set(const Value& key, Value value, Budget& budget);

  const std::vector<Entry>& entries() const { return entries_; }
  size_t size() const { return entries_.size(); }

 private:
  // Up to this size a scan is faster than a hash.
  static constexpr size_t kMaxUnindexedSize = 8;

  // Both give size() if the key is absent.
  size_t Position(std::string_view key) const;
  size_t Position(const Value& key, Budget& budget) const;

  std::vector<Entry> entries_;
  // The string keys among the first `num_indexed_` entries.
  absl::flat_hash_map<std::string_view, size_t> index_;
  size_t num_indexed_ = 0;
};

// The error for an operation that `value` does not support: "cannot `action` a 'int'". For an
// undefined value it names what is missing instead.
absl::Status Unsupported(std::string_view action, const Value& value);

// Python's `==`.
bool Equal(const Value& left, const Value& right, Budget& budget);

// A value whose items() are what a `for` over `value` visits.
absl::StatusOr<Value> Iterate(const Value& value, Budget& budget);

// The (key, value) tuples of `dict`.
Items Pairs(const Dict& dict, Budget& budget);

absl::StatusOr<int64_t> Length(const Value& value, Budget& budget);

}  // namespace baton::jinja
