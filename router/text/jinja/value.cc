#include "router/text/jinja/value.h"

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"

namespace baton::jinja {
namespace {

bool EqualDicts(const Dict& left, const Dict& right, Budget& budget) {
  return left.size() == right.size() &&
         std::ranges::all_of(left.entries(), [&](const Dict::Entry& entry) {
           const Value* other = right.Find(entry.first, budget);
           return other != nullptr && Equal(entry.second, *other, budget);
         });
}

}  // namespace

Value Value::Undefined(const Value& name, Kind kind) {
  return Value(kind, name.is_string() ? name.object_ : nullptr);
}

Value Value::Bool(bool value) {
  Value result(Kind::kBool);
  result.integer_ = value ? 1 : 0;
  return result;
}

Value Value::Int(int64_t value) {
  Value result(Kind::kInt);
  result.integer_ = value;
  return result;
}

Value Value::Float(double value) {
  Value result(Kind::kFloat);
  result.float_ = value;
  return result;
}

Value Value::LargeInt(uint64_t value) {
  Value result = Float(static_cast<double>(value));
  result.object_ = std::make_shared<Text>(absl::StrCat(value));
  return result;
}

Value Value::String(Text text, Kind kind) {
  return Value(kind, std::make_shared<Text>(std::move(text)));
}

Value Value::Sequence(Kind kind, Items items, Budget& budget) {
  budget.Spend(kStepsPerAllocation + items.size());
  Value result(kind);
  for (const Value& item : items) result.depth_ = std::max(result.depth_, item.depth_ + 1);
  result.object_ = std::make_shared<Items>(std::move(items));
  return std::move(result).CheckDepth(budget);
}

Value Value::Mapping(Dict dict, Budget& budget) {
  budget.Spend(kStepsPerAllocation + 2 * dict.size());
  Value result(Kind::kDict);
  for (const auto& [key, value] : dict.entries()) {
    result.depth_ = std::max({result.depth_, key.depth_ + 1, value.depth_ + 1});
  }
  result.object_ = std::make_shared<Dict>(std::move(dict));
  return std::move(result).CheckDepth(budget);
}

Value Value::CheckDepth(Budget& budget) && {
  const int limit = budget.limits().max_value_depth;
  if (depth_ <= limit) return std::move(*this);
  budget.Fail(absl::StrCat("a value is nested more than ", limit, " levels deep"));
  return Value(Kind::kList, std::make_shared<Items>());
}

Value Value::Namespace(Dict* attributes) {
  Value result(Kind::kNamespace);
  result.attributes_ = attributes;
  return result;
}

Value Value::Loop(const Value& sequence, size_t index) {
  Value result = sequence;
  result.kind_ = Kind::kLoop;
  result.integer_ = static_cast<int64_t>(index);
  return result;
}

Value Value::Closure(std::shared_ptr<const Macro> macro) {
  return Value(Kind::kMacro, std::move(macro));
}

Value Value::Function(const Builtin& builtin, const Value& self) {
  Value result(Kind::kFunction, std::make_shared<Value>(self));
  result.builtin_ = &builtin;
  result.depth_ = self.depth_ + 1;
  return result;
}

bool Value::AppendInPlace(const Value& tail, Budget& budget) {
  if (kind_ != tail.kind_ || object_.use_count() != 1) return false;
  if (kind_ == Kind::kString) {
    Text& own = const_cast<Text&>(text());
    TextBuilder out(budget, std::move(own));
    out.Append(tail.text());
    own = out.Finish();
    return true;
  }
  if (kind_ != Kind::kList) return false;
  budget.Spend(tail.items().size());
  auto& own = const_cast<Items&>(items());
  own.insert(own.end(), tail.items().begin(), tail.items().end());
  depth_ = std::max(depth_, tail.depth_);
  return true;
}

bool Value::IsTrue() const {
  if (is_undefined() || is_none()) return false;
  if (is_number()) return number() != 0;
  if (is_string()) return !text().empty();
  if (is_dict()) return !dict().entries().empty();
  return !has_items() || kind_ == Kind::kGenerator || !items().empty();
}

bool Value::IsSameAs(const Value& other) const {
  if (kind_ != other.kind_) return false;
  if (kind_ == Kind::kFloat) return float_ == other.float_;
  if (kind_ == Kind::kNamespace) return attributes_ == other.attributes_;
  return is_integer() ? integer_ == other.integer_ : object_ == other.object_;
}

std::string_view Value::TypeName() const {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"Undefined", "Undefined", "NoneType", "bool", "int", "float", "str", "Markup", "list",
       "tuple", "range", "dict view", "generator", "dict", "Namespace", "LoopContext", "Macro",
       "function"});
  static_assert(kNames.size() == static_cast<size_t>(Kind::kFunction) + 1);
  return kNames[static_cast<size_t>(kind_)];
}

size_t Dict::Position(std::string_view key) const {
  if (num_indexed_ > 0) {
    const auto found = index_.find(key);
    return found == index_.end() ? size() : found->second;
  }
  const auto has_key = [&](const Entry& entry) {
    return entry.first.is_string() && entry.first.view() == key;
  };
  return std::ranges::find_if(entries_, has_key) - entries_.begin();
}

size_t Dict::Position(const Value& key, Budget& budget) const {
  if (key.is_string()) {
    budget.SpendBytes(key.text().size());
    return Position(key.view());
  }
  const auto has_key = [&](const Entry& entry) { return Equal(entry.first, key, budget); };
  return budget.ok() ? std::ranges::find_if(entries_, has_key) - entries_.begin() : size();
}

const Value* Dict::Find(std::string_view key) const {
  const size_t position = Position(key);
  return position == size() ? nullptr : &entries_[position].second;
}

const Value* Dict::Find(const Value& key, Budget& budget) const {
  const size_t position = Position(key, budget);
  return position == size() ? nullptr : &entries_[position].second;
}

void Dict::Set(const Value& key, Value value, Budget& budget) {
  const size_t position = Position(key, budget);
  if (position < size()) {
    entries_[position].second = std::move(value);
    return;
  }
  entries_.emplace_back(key, std::move(value));
  if (size() <= kMaxUnindexedSize) return;
  for (; num_indexed_ < size(); ++num_indexed_) {
    const Value& unindexed = entries_[num_indexed_].first;
    if (unindexed.is_string()) index_.emplace(unindexed.view(), num_indexed_);
  }
}

absl::Status Unsupported(std::string_view action, const Value& value) {
  if (value.kind() == Kind::kForbidden) {
    return absl::InvalidArgumentError(
        absl::StrCat("'", value.view(), "' would change a list or dict, which no template may"));
  }
  if (value.is_undefined() && value.has_text()) {
    return absl::InvalidArgumentError(absl::StrCat("'", value.view(), "' is undefined"));
  }
  return absl::InvalidArgumentError(
      absl::StrCat("cannot ", action, " a value of type '", value.TypeName(), "'"));
}

bool Equal(const Value& left, const Value& right, Budget& budget) {
  if (!budget.Spend(1)) return false;
  if (left.is_integer() && right.is_integer()) return left.integer() == right.integer();
  if (left.is_number() && right.is_number()) return left.number() == right.number();
  if (left.is_undefined() && right.is_undefined()) return true;
  if (left.IsSameAs(right)) return true;
  if (left.is_string() && right.is_string()) {
    return left.text().size() == right.text().size() && budget.SpendBytes(left.text().size()) &&
           left.view() == right.view();
  }
  if (left.kind() != right.kind()) return false;
  if (left.is_dict()) return EqualDicts(left.dict(), right.dict(), budget);
  return left.has_items() && left.kind() != Kind::kGenerator &&
         std::ranges::equal(left.items(), right.items(),
                            [&](const Value& a, const Value& b) { return Equal(a, b, budget); });
}

absl::StatusOr<Value> Iterate(const Value& value, Budget& budget) {
  if (value.has_items()) return value;
  Items items;
  if (value.is_dict()) {
    for (const Dict::Entry& entry : value.dict().entries()) items.push_back(entry.first);
  } else if (value.is_string()) {
    for (size_t offset = 0; offset < value.text().size() && budget.Spend(kStepsPerAllocation);) {
      const size_t end = offset + CharacterAt(value.view(), offset).size;
      items.push_back(Value::String(Substring(value.text(), offset, end, budget)));
      offset = end;
    }
  } else if (!value.is_undefined()) {
    return Unsupported("iterate over", value);
  }
  return Value::Sequence(Kind::kList, std::move(items), budget);
}

Items Pairs(const Dict& dict, Budget& budget) {
  Items pairs;
  for (const auto& [key, value] : dict.entries()) {
    pairs.push_back(Value::Sequence(Kind::kTuple, {key, value}, budget));
  }
  return pairs;
}

absl::StatusOr<int64_t> Length(const Value& value, Budget& budget) {
  if (value.is_undefined()) return 0;
  if (value.is_dict()) return std::ssize(value.dict().entries());
  if (value.is_string()) {
    budget.SpendBytes(value.text().size());
    return CountCharacters(value.view());
  }
  if (value.has_items() && value.kind() != Kind::kGenerator) return std::ssize(value.items());
  return Unsupported("take the length of", value);
}

}  // namespace baton::jinja
