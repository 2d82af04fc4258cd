#include "services/cli/flag_set.h"

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace baton {
namespace {

absl::Status Expected(std::string_view what, std::string_view text) {
  return absl::InvalidArgumentError(absl::StrCat("expected ", what, ", got '", text, "'"));
}

}  // namespace

ValueType<int64_t> Integer(int64_t min, int64_t max) {
  return {"INT", [min, max](const std::string& text) -> absl::StatusOr<int64_t> {
            int64_t number = 0;
            if (absl::SimpleAtoi(text, &number) && number >= min && number <= max) return number;
            return Expected(absl::StrCat("a whole number from ", min, " to ", max), text);
          }};
}

ValueType<double> Real(const std::string& what, bool (*accepts)(double)) {
  return {"FLOAT", [what, accepts](const std::string& text) -> absl::StatusOr<double> {
            double number = 0;
            if (absl::SimpleAtod(text, &number) && accepts(number)) return number;
            return Expected(what, text);
          }};
}

ValueType<std::string> TextThat(const std::string& what,
                                std::function<bool(const std::string&)> accepts, std::string name) {
  return {
      std::move(name),
      [what, accepts = std::move(accepts)](const std::string& text) -> absl::StatusOr<std::string> {
        if (accepts(text)) return text;
        return Expected(what, text);
      }};
}

ValueType<std::string> Text() {
  return {"TEXT", [](const std::string& text) { return text; }};
}

ValueType<std::string> OneOf(const std::vector<std::string>& names) {
  return TextThat(
      "one of " + absl::StrJoin(names, ", "),
      [names](const std::string& text) { return std::ranges::find(names, text) != names.end(); },
      absl::StrJoin(names, "|"));
}

ValueType<double> NonNegative() {
  return Real("a number that is not negative", [](double number) { return number >= 0; });
}

// Up to about a year, so that a deadline never overflows a clock.
ValueType<double> Seconds() {
  return Real("seconds, from 0 to 3e7",
              [](double seconds) { return seconds >= 0 && seconds <= 3e7; });
}

ValueType<double> PositiveSeconds() {
  return Real("seconds, above 0 and at most 3e7",
              [](double seconds) { return seconds > 0 && seconds <= 3e7; });
}

std::vector<std::string> Flag::Variables() const {
  if (name == "MODEL") return {"BATON_MODEL"};
  if (!name.starts_with("--")) return {};
  const std::string word = absl::AsciiStrToUpper(absl::StrReplaceAll(name.substr(2), {{"-", "_"}}));
  if (negatable) return {"BATON_" + word, "BATON_NO_" + word};
  return {"BATON_" + word};
}

Flag& FlagSet::AddSwitch(std::string name, bool& field, std::string help) {
  const auto set = [&field](const std::string& text) {
    field = text == "true";
    return absl::OkStatus();
  };
  return Append({.name = std::move(name),
                 .help = std::move(help),
                 .kind = Flag::Kind::kSwitch,
                 .negatable = field,
                 .set = set});
}

bool FlagSet::WasGiven(std::string_view name) const {
  const auto found = std::ranges::find(flags_, name, &Flag::name);
  return found != flags_.end() && !found->values.empty();
}

Flag& FlagSet::AddNames(std::string name, std::string help, const std::vector<std::string>& names,
                        std::function<void(size_t index)> choose) {
  const ValueType<std::string> type = OneOf(names);
  const auto set = [type, names,
                    choose = std::move(choose)](const std::string& text) -> absl::Status {
    ABSL_RETURN_IF_ERROR(type.parse(text).status());
    choose(std::ranges::find(names, text) - names.begin());
    return absl::OkStatus();
  };
  return Append({.name = std::move(name),
                 .help = std::move(help),
                 .type_name = type.name,
                 .default_text = names.front(),
                 .set = set});
}

Flag& FlagSet::Append(Flag flag) {
  flag.group = group_;
  return flags_.emplace_back(std::move(flag));
}

}  // namespace baton
