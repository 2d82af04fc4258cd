// A command's flags as plain data, and the types of their values. command_line.h fills them in.
#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"

namespace baton {

template <typename T>
struct ValueType {
  // What --help shows in the place of a value.
  std::string name;
  std::function<absl::StatusOr<T>(const std::string&)> parse;
};

ValueType<int64_t> Integer(int64_t min, int64_t max = std::numeric_limits<int32_t>::max());
// In these two, `what` completes "expected ..." in an error.
ValueType<double> Real(const std::string& what, bool (*accepts)(double));
ValueType<std::string> TextThat(const std::string& what,
                                std::function<bool(const std::string&)> accepts,
                                std::string name = "TEXT");
ValueType<std::string> Text();
ValueType<std::string> OneOf(const std::vector<std::string>& names);
ValueType<double> NonNegative();
ValueType<double> Seconds();
ValueType<double> PositiveSeconds();

struct Flag {
  enum class Kind : uint8_t {
    kValue,     // The last one counts.
    kSwitch,    // Its value is "true" or "false".
    kRepeated,  // Each one counts.
    kList,      // The same, and commas part the items.
    kWords,     // The same, and so do spaces.
    kPairs,     // The same for NAME=VALUE, except that an argument with one = stays whole.
  };

  // "--name", or "NAME" for a positional argument.
  std::string name;
  std::string help;
  std::string group;
  std::string type_name;
  std::string default_text;
  Kind kind = Kind::kValue;
  // A switch that --no-NAME turns off.
  bool negatable = false;
  bool required = false;
  // It protects something, so an empty value is an error even in a variable.
  bool refuses_empty = false;
  // Its variable is not read if this other flag is on the command line.
  std::string alternative;
  std::function<absl::Status(const std::string&)> set;

  // What it was given, on the command line or in its variable.
  std::vector<std::string> values;

  // Its own and then its negation's, if it has them.
  std::vector<std::string> Variables() const;
};

// Each field must outlive the set. Its present value is the flag's default.
class FlagSet {
 public:
  // The heading in --help of the flags that follow.
  void StartGroup(std::string name) { group_ = std::move(name); }

  // A vector gets every value that is given, and a duration is given in seconds.
  template <typename Field, typename T = std::string>
  Flag& Add(const std::string& name, Field& field, const std::string& help,
            ValueType<T> type = Text()) {
    const auto set = [&field, parse = std::move(type.parse)](const std::string& text) {
      const absl::StatusOr<T> value = parse(text);
      if (value.ok()) Assign(field, *value);
      return value.status();
    };
    return Append({.name = name,
                   .help = help,
                   .type_name = std::move(type.name),
                   .default_text = TextOf(field),
                   .set = set});
  }

  // The first choice is the default.
  template <typename T>
  Flag& AddChoice(const std::string& name, T& field, const std::string& help,
                  const std::vector<std::pair<std::string, T>>& choices) {
    std::vector<std::string> names(choices.size());
    std::ranges::transform(choices, names.begin(), &std::pair<std::string, T>::first);
    return AddNames(name, help, names,
                    [&field, choices](size_t index) { field = choices[index].second; });
  }

  // One that is on by default also gets --no-NAME.
  Flag& AddSwitch(std::string name, bool& field, std::string help);

  std::deque<Flag>& flags() { return flags_; }
  const std::deque<Flag>& flags() const { return flags_; }
  bool WasGiven(std::string_view name) const;

 private:
  template <typename Field, typename T>
  static void Assign(Field& field, const T& value) {
    if constexpr (std::is_same_v<Field, std::chrono::milliseconds>) {
      field = std::chrono::ceil<Field>(std::chrono::duration<double>(value));
    } else if constexpr (std::is_same_v<Field, std::vector<T>>) {
      field.push_back(value);
    } else {
      field = value;
    }
  }

  template <typename Field>
  static std::string TextOf(const Field& field) {
    if constexpr (std::is_same_v<Field, std::chrono::milliseconds>) {
      return absl::StrCat(std::chrono::duration<double>(field).count());
    } else if constexpr (std::is_arithmetic_v<Field> || std::is_same_v<Field, std::string>) {
      return absl::StrCat(field);
    } else {
      return "";
    }
  }

  Flag& AddNames(std::string name, std::string help, const std::vector<std::string>& names,
                 std::function<void(size_t index)> choose);
  Flag& Append(Flag flag);

  std::string group_ = "OPTIONS";
  std::deque<Flag> flags_;
};

}  // namespace baton
