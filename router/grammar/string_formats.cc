#include "router/grammar/string_formats.h"

#include "absl/strings/str_cat.h"

namespace baton {
namespace {

// No year 0, and a leap day only in a leap year.
constexpr std::string_view kDate =
    R"((([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-)"
    R"(((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31))"
    R"(|(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)-02-29))";
constexpr std::string_view kTime =
    R"(([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d))";
constexpr std::string_view kDuration =
    R"(P(\d{1,6}W|(\d{1,6}Y(\d{1,6}M(\d{1,6}D)?)?|\d{1,6}M(\d{1,6}D)?|\d{1,6}D))";
constexpr std::string_view kDurationTime =
    R"(T(\d{1,6}H(\d{1,6}M(\d{1,6}S)?)?|\d{1,6}M(\d{1,6}S)?|\d{1,6}S))";
constexpr std::string_view kLabel = "[a-zA-Z0-9]+(-[a-zA-Z0-9]+)*";
constexpr std::string_view kOctet = R"((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d))";
constexpr std::string_view kHex = "[0-9a-fA-F]";
constexpr std::string_view kUriText = R"(([\w.~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*)";

// Eight groups, or fewer around a "::".
std::string Ipv6() {
  const std::string group = absl::StrCat(kHex, "{1,4}");
  const auto groups = [&](int most) {
    return most == 0 ? "" : absl::StrCat("(", group, "(:", group, "){0,", most - 1, "})?");
  };
  std::string pattern = absl::StrCat(group, "(:", group, "){7}");
  for (int before = 0; before <= 7; ++before) {
    absl::StrAppend(&pattern, "|", groups(before), "::", groups(7 - before));
  }
  return pattern;
}

}  // namespace

std::optional<std::string> FormatPattern(std::string_view format) {
  std::string host = absl::StrCat(kLabel, R"((\.)", kLabel, ")*");
  if (format == "date") return std::string(kDate);
  if (format == "time") return std::string(kTime);
  if (format == "date-time") return absl::StrCat(kDate, "T", kTime);
  if (format == "duration") {
    return absl::StrCat(kDuration, "(", kDurationTime, ")?|", kDurationTime, ")");
  }
  if (format == "hostname") return host;
  if (format == "email") return absl::StrCat(R"([\w+-]+(\.[\w+-]+)*@)", host, R"(\.[a-zA-Z]{2,})");
  if (format == "ipv4") return absl::StrCat(kOctet, R"((\.)", kOctet, "){3}");
  if (format == "ipv6") return Ipv6();
  if (format == "uuid") return absl::StrCat(kHex, "{8}(-", kHex, "{4}){3}-", kHex, "{12}");
  if (format != "uri") return std::nullopt;
  return absl::StrCat("[a-z][a-z0-9+.-]*://", host, R"((:\d{1,4})?([/?])", kUriText, ")?(#",
                      kUriText, ")?");
}

}  // namespace baton
