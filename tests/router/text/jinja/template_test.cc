// What a comparison with jinja2 (parity_test.py) cannot show: the wording of errors, the limits,
// the tracking of typed text, and sharing between threads.
#include "router/text/jinja/template.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <thread>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/status_matchers.h"
#include "absl/strings/str_cat.h"

namespace baton::jinja {
namespace {

using ::absl_testing::IsOkAndHolds;
using ::absl_testing::StatusIs;
using ::testing::HasSubstr;

struct Example {
  std::string source;
  std::string_view expected;
};

Value TypedVariables(std::string_view json) {
  Budget budget;
  return FromJson(ParseJson(json, "variables").value(), Origin::kTyped, budget);
}

// The output, with « and » around what came from the variables.
absl::StatusOr<std::string> Render(std::string_view source, std::string_view variables = "{}",
                                   const Limits& limits = {}) {
  ABSL_ASSIGN_OR_RETURN(const Template program, Template::Compile(source));
  ABSL_ASSIGN_OR_RETURN(const Text text, program.Render(TypedVariables(variables).dict(),
                                                        absl::FromUnixSeconds(1e9), limits));
  std::string marked;
  size_t copied = 0;
  for (const auto& [begin, end] : text.typed_ranges()) {
    absl::StrAppend(&marked, text.view().substr(copied, begin - copied), "«",
                    text.view().substr(begin, end - begin), "»");
    copied = end;
  }
  return absl::StrCat(marked, text.view().substr(copied));
}

void ExpectErrors(const std::vector<Example>& examples, const Limits& limits = {}) {
  for (const auto& [source, message] : examples) {
    EXPECT_THAT(Render(source, "{}", limits),
                StatusIs(absl::StatusCode::kInvalidArgument, HasSubstr(message)))
        << source.substr(0, 200);
  }
}

std::string Repeat(std::string_view text, int times) {
  std::string repeated;
  for (int i = 0; i < times; ++i) repeated += text;
  return repeated;
}

TEST(TemplateTest, SyntaxErrorsNameTheLine) {
  ExpectErrors({
      {"a\nb\n{{ 1 + }}", "line 3: expected an expression, found '}}'"},
      {"a\r\n{% if x %}\r\nb\r\nc", "line 4: expected 'endif' for the block of line 2"},
      {"{# one\ntwo #}\n{% endfor %}", "line 3: the tag 'endfor' is unknown or out of place"},
      {"\n\n{{- 'two\nlines' ? }}", "line 4: unexpected character '?'"},
      {"\n{{ 'open }}", "line 2: a string is never closed"},
      {"\n{{ x", "line 2: a tag is never closed"},
      {"\n{# x", "line 2: a comment is never closed"},
      {"{% raw %}\nx", "line 1: a raw block is never closed"},
      {"{% include 'other' %}", "line 1: the tag 'include' is unknown"},
      {"{% break %}", "line 1: 'break' is outside any loop"},
      {"{% set 1 = 2 %}", "line 1: only a name or a namespace's attribute"},
      {"{{ '\\ud800' }}", "line 1: a string has an escape that names no character"},
      {"ok\ncaf\xE9", "line 2: not UTF-8"},
  });
}

TEST(TemplateTest, RenderingErrorsNameTheLineAndCause) {
  ExpectErrors({
      {"\n{{ user.name }}", "line 2: 'user' is undefined"},
      {"{% macro f() %}\n{{ 'a' + none }}{% endmacro %}\n{{ f() }}",
       "line 2: cannot add 'str' and 'NoneType'"},
      {"{{ [].append(1) }}", "'append' would change a list or dict"},
      {"{{ 1 | sparkle }}", "there is no filter 'sparkle'"},
      {"{{ 'a'.replace('a') }}", "replace() needs the argument 'new'"},
      {"{{ 'a'.split(1) }}", "cannot give split() as 'sep' a value of type 'int'"},
      {"{{ 2 ** 63 }}", "an integer overflows 64 bits"},
      {"{% set ns = namespace() %}{% with %}{% macro f() %}{% endmacro %}{% set ns.f = f %}"
       "{% endwith %}{{ ns.f() }}",
       "after the block that defined it ended"},
  });
}

TEST(TemplateTest, RaisedMessageIsUntouched) {
  EXPECT_THAT(Render("\n{{ raise_exception('Roles must ' ~ 'alternate') }}"),
              StatusIs(absl::StatusCode::kInvalidArgument, "Roles must alternate"));
}

TEST(TemplateTest, EveryPrefixOfATemplateCompilesOrNamesALine) {
  const std::string source =
      "{% macro f(a, b=[1, {'k': (2.5e1,)}]) -%}{{ a[1:][::-1] ~ \"\\u00e9\\n\" }}{%- endmacro %}"
      "{# c #}{% raw %}{{{% endraw %}{% for i, j in x if i is not in [1] %}{% set y | trim %}a"
      "{% endset %}{% else %}{% call(z) f(a=-1) %}{% endcall %}{% endfor %}";
  for (size_t size = 0; size < source.size(); ++size) {
    const absl::Status status = Template::Compile(source.substr(0, size)).status();
    EXPECT_TRUE(status.ok() || status.message().starts_with("line 1: ")) << status;
  }
  EXPECT_TRUE(Template::Compile(source).ok());
}

TEST(TemplateTest, NestingIsBounded) {
  constexpr int kDepth = 5000;
  constexpr std::string_view kTooDeep = "nested more than 100 levels deep";
  ExpectErrors({
      {"{{ " + Repeat("(", kDepth) + " }}", kTooDeep},
      {"{{ " + Repeat("[", kDepth) + " }}", kTooDeep},
      {"{{ " + Repeat("not ", kDepth) + "x }}", kTooDeep},
      {"{{ " + Repeat("-", kDepth) + "1 }}", kTooDeep},
      {"{{ x" + Repeat(".y", kDepth) + " }}", kTooDeep},
      {"{{ x" + Repeat("|trim", kDepth) + " }}", kTooDeep},
      {Repeat("{% if x %}", kDepth), kTooDeep},
  });
  // Length is not depth.
  EXPECT_THAT(Render("{{ 0" + Repeat(" + 1", kDepth) + " }}"), IsOkAndHolds("5000"));
  EXPECT_THAT(Render("{% if x %}" + Repeat("{% elif x %}", kDepth) + "{% else %}end{% endif %}"),
              IsOkAndHolds("end"));
}

TEST(TemplateTest, RecursionAndSizesAreBounded) {
  ExpectErrors({
      {"{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion goes more than 600 levels"},
      {"{{ range(100001) }}", "range() has more than 100000 elements"},
      {"{{ range(-9223372036854775807, 9223372036854775807) }}", "range() has more than"},
      {"{% set ns = namespace(x=[]) %}{% for _ in range(999) %}{% set ns.x = [ns.x] %}{% endfor %}",
       "a value is nested more than 256 levels deep"},
      {"{% set ns = namespace(x='ab') %}{% for _ in range(99) %}{% set ns.x = ns.x ~ ns.x %}"
       "{% endfor %}",
       "a text of more than 67108864 bytes"},
  });
  constexpr std::string_view kTooLong = "a text of more than 1000 bytes";
  ExpectErrors({{"{% for _ in range(1001) %}x{% endfor %}", kTooLong},
                {"{{ 'x' * 2 ** 62 }}", kTooLong},
                {"{{ 'x'.center(2 ** 62) }}", kTooLong},
                {"{{ [1] | tojson(indent=2 ** 62) }}", kTooLong},
                {"{{ ('x' * 99).replace('', 'y' * 99) }}", kTooLong}},
               {.max_text_bytes = 1000});
}

TEST(TemplateTest, StepsAreBounded) {
  // Two lists of 2^60 leaves each, in 120 small nodes.
  const std::string trees =
      "{% set ns = namespace(a=1, b=1) %}{% for _ in range(60) %}{% set ns.a = [ns.a, ns.a] %}"
      "{% set ns.b = [ns.b, ns.b] %}{% endfor %}";
  constexpr std::string_view kTooSlow = "more than 50000 steps";
  ExpectErrors({{"{% set r = range(999) %}{% for _ in r %}{% for _ in r %}{% endfor %}{% endfor %}",
                 kTooSlow},
                {"{{ [0] * 2 ** 62 }}", kTooSlow},
                {"{{ [0] | batch(2 ** 62, 0) }}", kTooSlow},
                {trees + "{{ ns.a == ns.b }}", kTooSlow},
                {trees + "{{ ns.a }}", kTooSlow},
                {trees + "{{ ns.a | tojson }}", kTooSlow}},
               {.max_steps = 50'000});
}

TEST(TemplateTest, CostIsLinearInTheInput) {
  constexpr int kCount = 5000;
  std::string variables = R"({"d": {"first": 0)";
  for (int i = 1; i < kCount; ++i) absl::StrAppend(&variables, ", \"key", i, "\": 0");
  variables += "}}";
  EXPECT_THAT(Render("{% set keys = d | list %}{% for key in keys %}{% set all = keys | default %}"
                     "{% if loop.index <= all | length and keys[loop.index0] in d %}{{ d[key] }}"
                     "{% endif %}{% endfor %}",
                     variables, {.max_steps = 60 * kCount}),
              IsOkAndHolds(std::string(kCount, '0')));
}

TEST(TemplateTest, AddingToANamespaceCostsOnlyWhatIsAdded) {
  constexpr int kCount = 5000;
  EXPECT_THAT(
      Render("{% set ns = namespace(a='', b='', c=[]) %}{% for i in range(count) %}"
             "{% set ns.a = ns.a + '<' + s %}{% set ns.b = ns.b ~ 0 %}"
             "{% set ns.c = ns.c + ['-'] %}{% endfor %}{{ ns.a }}{{ ns.b }}{{ ns.c | join }}",
             absl::StrCat(R"({"s": "typed", "count": )", kCount, "}"), {.max_steps = 60 * kCount}),
      IsOkAndHolds(Repeat("<«typed»", kCount) + Repeat("0", kCount) + Repeat("-", kCount)));
}

TEST(TemplateTest, TypedTextIsTrackedThroughEveryOperation) {
  const Example examples[] = {
      {"<{{ s }}>{{ s }}{{ s }}", "<« a,b »>« a,b  a,b »"},
      {"{{ ('<' + s ~ '> ') | trim }}", "<« a,b »>"},
      {"{{ ('<' ~ s ~ '>')[2:] }} {{ ('<' ~ s)[::-1] }}", "«a,b »> « b,a »<"},
      {"{{ ('<' ~ s ~ '>').split(',') | join('|') }}", "<« a»|«b »>"},
      {"{{ s.replace(',', '<>') | upper }}", "« A»<>«B »"},
      {"{{ '<%s>' % s }}{{ '<{}>'.format(s) }}", "<« a,b »><« a,b »>"},
      {"{{ d | tojson }} {{ d }}", R"({"«k»": ["«x\n»", 1]} {'«k»': ['«x\n»', 1]})"},
      {"{% macro f(x) %}<{{ x }}>{% endmacro %}{% set y %}{{ f(s) }}{% endset %}{{ y }}",
       "<« a,b »>"},
  };
  for (const auto& [source, expected] : examples) {
    EXPECT_THAT(Render(source, R"({"s": " a,b ", "d": {"k": ["x\n", 1]}})"),
                IsOkAndHolds(expected));
  }
}

TEST(TemplateTest, TheClockIsAnArgument) {
  EXPECT_THAT(Render("{{ strftime_now('%B %Y') }}"), IsOkAndHolds("September 2001"));
}

TEST(TemplateTest, ThreadsShareATemplateAndItsVariables) {
  const Template program =
      Template::Compile(
          "{% set ns = namespace(sum=0) %}{% macro add(n) %}{% set ns.sum = ns.sum + n %}"
          "{% endmacro %}{% for n in numbers * 100 %}{{ add(n) }}{% endfor %}{{ ns.sum }}")
          .value();
  const Value variables = TypedVariables(R"({"numbers": [1, 2, 3]})");
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int round = 0; round < 50; ++round) {
        EXPECT_EQ(program.Render(variables.dict(), absl::UnixEpoch()).value().view(), "600");
      }
    });
  }
}

}  // namespace
}  // namespace baton::jinja
