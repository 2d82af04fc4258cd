#include "proto/json.h"

#include <cmath>
#include <limits>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "proto/text_file.h"

template class nlohmann::basic_json<nlohmann::ordered_map>;

namespace baton {
namespace {

// Builds the tree from parser events. The library's own builder searches an ordered object on
// every insertion, which is quadratic in a vocabulary's size, and has no depth limit.
class TreeBuilder final : public nlohmann::json_sax<Json> {
 public:
  bool null() override { return Add(nullptr); }
  bool boolean(bool value) override { return Add(value); }
  bool number_integer(int64_t value) override { return Add(value); }
  bool number_unsigned(uint64_t value) override { return Add(value); }
  bool number_float(double value, const std::string& /*text*/) override { return Add(value); }
  bool string(std::string& value) override { return Add(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return Open(); }
  bool start_array(size_t /*size*/) override { return Open(); }

  bool key(std::string& key) override {
    open_.back().keys.push_back(std::move(key));
    return true;
  }

  bool end_array() override {
    Json array(std::move(open_.back().values));
    open_.pop_back();
    return Add(std::move(array));
  }

  bool end_object() override {
    Container& source = open_.back();
    Json::object_t members;
    members.reserve(source.keys.size());
    absl::flat_hash_map<std::string_view, Json*> seen;
    seen.reserve(source.keys.size());
    for (size_t i = 0; i < source.keys.size(); ++i) {
      Json*& slot = seen[source.keys[i]];
      if (slot == nullptr) slot = &members.emplace_back(source.keys[i], nullptr).second;
      *slot = std::move(source.values[i]);
    }
    open_.pop_back();
    return Add(Json(std::move(members)));
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    // The library's text is "[json.exception.NAME] CAUSE; last read: 'INPUT'". The input may be
    // huge or not UTF-8, so only the cause is kept.
    std::string_view cause = error.what();
    cause.remove_prefix(cause.find("] ") + 2);
    error_ = cause.substr(0, std::min(cause.find("; last read"), kMaxCauseBytes));
    return false;
  }

  Json TakeRoot() { return std::move(root_); }
  const std::string& error() const { return error_; }

 private:
  static constexpr size_t kMaxCauseBytes = 256;

  struct Container {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool Open() {
    if (open_.size() == kMaxJsonDepth) {
      error_ = absl::StrCat("nested more than ", kMaxJsonDepth, " levels deep");
      return false;
    }
    open_.emplace_back();
    return true;
  }

  bool Add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else {
      open_.back().values.push_back(std::move(value));
    }
    return true;
  }

  std::vector<Container> open_;
  Json root_;
  std::string error_;
};

absl::Status WrongType(const Json& value, std::string_view what, std::string_view expected) {
  const std::string found = value.is_number() ? value.dump() : value.type_name();
  return absl::InvalidArgumentError(absl::StrCat(what, " must be ", expected, ", not ", found));
}

}  // namespace

absl::StatusOr<Json> ParseJson(std::string_view text, std::string_view what) {
  ABSL_ASSIGN_OR_RETURN(text, TextOfFile(text, what));
  TreeBuilder builder;
  if (!Json::sax_parse(text, &builder)) {
    return absl::InvalidArgumentError(absl::StrCat(what, " is not valid JSON: ", builder.error()));
  }
  return builder.TakeRoot();
}

std::string DumpJson(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

const Json* FindMember(const Json& object, std::string_view key) {
  const auto member = object.find(key);
  return member == object.end() || member->is_null() ? nullptr : &*member;
}

template <>
absl::StatusOr<bool> JsonAs(const Json& value, std::string_view what) {
  if (!value.is_boolean()) return WrongType(value, what, "true or false");
  return value.get<bool>();
}

template <>
absl::StatusOr<int64_t> JsonAs(const Json& value, std::string_view what) {
  if (!value.is_number()) return WrongType(value, what, "an integer");
  if (value.is_number_float()) {
    const auto number = value.get<double>();
    if (number != std::trunc(number)) return WrongType(value, what, "an integer");
    if (std::abs(number) >= 0x1p63) return WrongType(value, what, "a 64-bit integer");
  } else if (value.is_number_unsigned() && !std::in_range<int64_t>(value.get<uint64_t>())) {
    return WrongType(value, what, "a 64-bit integer");
  }
  return value.get<int64_t>();
}

template <>
absl::StatusOr<int32_t> JsonAs(const Json& value, std::string_view what) {
  ABSL_ASSIGN_OR_RETURN(const int64_t number, JsonAs<int64_t>(value, what));
  if (!std::in_range<int32_t>(number)) return WrongType(value, what, "a 32-bit integer");
  return static_cast<int32_t>(number);
}

template <>
absl::StatusOr<double> JsonAs(const Json& value, std::string_view what) {
  if (!value.is_number()) return WrongType(value, what, "a number");
  return value.get<double>();
}

template <>
absl::StatusOr<std::string> JsonAs(const Json& value, std::string_view what) {
  if (!value.is_string()) return WrongType(value, what, "a string");
  return value.get<std::string>();
}

}  // namespace baton
