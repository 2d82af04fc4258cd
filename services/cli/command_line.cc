// The only file that sees CLI11, which is slow to compile. It splits the words and writes --help.
#include "services/cli/command_line.h"

#include <algorithm>
#include <cstddef>
#include <cstdlib>
#include <numeric>
#include <string_view>
#include <utility>
#include <vector>

#include "CLI/CLI.hpp"
#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"

namespace baton {
namespace {

using Kind = Flag::Kind;
using Words = std::vector<std::string>;

void SetConventions(CLI::App& app) {
  app.set_version_flag("--version", "baton " BATON_VERSION, "Print the version and exit");
  app.footer(
      "Every flag is also a variable: --max-model-len is BATON_MAX_MODEL_LEN, and MODEL is "
      "BATON_MODEL. The command line wins.");
  app.require_subcommand(0, 1);
  // Unknown arguments are refused later, with a suggestion.
  app.allow_extras();
  app.get_formatter()->column_width(36);
  app.get_formatter()->right_column_width(64);
  app.get_formatter()->enable_default_flag_values(false);
}

void Declare(CLI::App& app, const Flag& flag) {
  CLI::Option* option = nullptr;
  if (flag.kind == Kind::kSwitch) {
    const std::string negation = flag.negatable ? ",!--no-" + flag.name.substr(2) : "";
    option = app.add_flag(flag.name + negation, flag.help);
  } else {
    option = app.add_option(flag.name, CLI::callback_t(),
                            flag.help + (flag.required ? ". Required" : ""));
    option->type_name(flag.type_name)->default_str(flag.default_text);
  }
  if (flag.kind == Kind::kWords || flag.kind == Kind::kPairs) option->expected(-1);
  const bool is_single = flag.kind == Kind::kValue || flag.kind == Kind::kSwitch;
  option->multi_option_policy(is_single ? CLI::MultiOptionPolicy::TakeLast
                                        : CLI::MultiOptionPolicy::TakeAll);
  option->group(flag.group);
}

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter != b[j - 1])});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

// The commands and long flags that `app` takes.
Words KnownWords(const CLI::App& app) {
  Words known;
  for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  for (const CLI::Option* option : app.get_options()) {
    for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
  }
  return known;
}

// What to do about a word that is no flag, and is like nothing that `app` takes.
std::string AdviseOnStrayWord(const CLI::App& app) {
  Words commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
  if (!commands.empty())
    return absl::StrCat("the commands are ", absl::StrJoin(commands, ", "), ".");
  const auto positionals =
      app.get_options([](const CLI::Option* option) { return option->get_positional(); });
  if (positionals.empty()) return "";
  return absl::StrCat("if it is part of ", positionals.back()->get_name(), ", put that in quotes.");
}

// What may have been meant by a word that `app` does not take; empty if there is no telling.
std::string GuessIntent(const CLI::App& app, const std::string& word) {
  for (const CLI::Option* option : app.get_options()) {
    if (option->get_positional() && absl::EqualsIgnoreCase(word, "--" + option->get_name())) {
      return absl::StrCat("write ", option->get_name(), " without a flag.");
    }
  }
  const Words known = KnownWords(app);
  const auto distance = [&](const std::string& name) { return EditDistance(word, name); };
  const std::string closest = std::ranges::min(known, {}, distance);
  if (distance(closest) <= 1 + word.size() / 5) return absl::StrCat("did you mean ", closest, "?");

  Words fits;
  for (const std::string& name : known) {
    if (word.size() > 3 && name.starts_with(word)) fits.push_back(name);
  }
  if (!fits.empty()) return absl::StrCat("did you mean ", absl::StrJoin(fits, " or "), "?");
  if (!word.starts_with('-')) return AdviseOnStrayWord(app);

  const CLI::App& program = app.get_parent() == nullptr ? app : *app.get_parent();
  for (const CLI::App* command : program.get_subcommands({})) {
    if (std::ranges::count(KnownWords(*command), word) > 0) fits.push_back(command->get_name());
  }
  return fits.empty() ? "" : absl::StrCat("it goes after ", absl::StrJoin(fits, " or "), ".");
}

// Refuses the first argument that `app` did not understand.
absl::Status RefuseUnknownArguments(const CLI::App& app, std::string_view usage) {
  Words unknown = app.remaining();
  std::erase(unknown, "--");
  if (unknown.empty()) return absl::OkStatus();
  const std::string word = unknown.front().substr(0, unknown.front().find('='));
  const std::string guess = GuessIntent(app, word);
  return absl::InvalidArgumentError(absl::StrCat("unknown argument '", word, "'",
                                                 guess.empty() ? "." : "; ", guess, " See `", usage,
                                                 " --help`."));
}

// An empty shell variable leaves `--flag=` or `--flag --next`, and CLI11 would take the next word
// for the value. And a word after a key may be another key, which an error must not quote.
absl::Status RefuseLostValues(const Flag& flag, std::span<const char* const> argv,
                              const Words& unknown) {
  for (size_t index = 0; flag.refuses_empty && index < argv.size(); ++index) {
    const auto word = [&](size_t offset) -> std::string_view {
      return index + offset < argv.size() ? argv[index + offset] : "";
    };
    if (word(0) == flag.name + "=" || (word(0) == flag.name && word(1).starts_with("--"))) {
      return absl::InvalidArgumentError(flag.name + " is empty");
    }
    const bool has_stray = std::ranges::count(unknown, word(2)) > 0 && !word(2).starts_with("--");
    if (word(0) == flag.name && flag.kind == Kind::kRepeated && has_stray) {
      return absl::InvalidArgumentError(flag.name + " takes one word; put commas between several");
    }
  }
  return absl::OkStatus();
}

// `negates` is for the variable of a switch's --no-NAME.
absl::StatusOr<Words> ValuesIn(const Flag& flag, const Words& words, bool negates) {
  switch (flag.kind) {
    case Kind::kValue:
      return Words{words.back()};
    case Kind::kRepeated:
      return words;
    case Kind::kSwitch: {
      const std::string word = absl::AsciiStrToLower(words.back());
      bool on = word == "on";
      if (on || word == "off" || absl::SimpleAtob(word, &on)) {
        return Words{on != negates ? "true" : "false"};
      }
      return absl::InvalidArgumentError(absl::StrCat("expected 1 or 0, got '", words.back(), "'"));
    }
    case Kind::kList:
    case Kind::kWords:
    case Kind::kPairs:
      break;
  }
  Words items;
  for (const std::string& word : words) {
    if (flag.kind == Kind::kPairs && std::ranges::count(word, '=') == 1) {
      items.push_back(word);
      continue;
    }
    const Words parts = absl::StrSplit(word, absl::ByAnyChar(", \t\r\n"), absl::SkipEmpty());
    items.insert(items.end(), parts.begin(), parts.end());
  }
  return items.empty() ? words : items;
}

absl::Status Apply(Flag& flag, const Words& words, bool negates = false) {
  ABSL_ASSIGN_OR_RETURN(flag.values, ValuesIn(flag, words, negates));
  for (const std::string& value : flag.values) {
    if (flag.refuses_empty && absl::StripAsciiWhitespace(value).empty()) {
      return absl::InvalidArgumentError("it is empty; give it a value, or leave it out");
    }
    ABSL_RETURN_IF_ERROR(flag.set(value));
  }
  return absl::OkStatus();
}

absl::Status ApplyCommandLine(Flag& flag, const CLI::Option& option) {
  if (flag.kind != Kind::kSwitch) return Apply(flag, option.results());
  try {
    return Apply(flag, {option.as<bool>() ? "true" : "false"});
  } catch (const CLI::Error&) {
    return Apply(flag, option.results());
  }
}

absl::Status ApplyEnvironment(Flag& flag) {
  const Words variables = flag.Variables();
  for (const std::string& variable : variables) {
    const char* value = std::getenv(variable.c_str());
    if (value == nullptr || (*value == '\0' && !flag.refuses_empty)) continue;
    ABSL_RETURN_IF_ERROR(Apply(flag, {value}, variable != variables.front())).SetPrepend()
        << variable << " in the environment: ";
    break;
  }
  return absl::OkStatus();
}

absl::Status SetFlags(const CLI::App& app, std::span<const char* const> argv, FlagSet& set) {
  const std::string usage = "baton " + app.get_name();
  for (const Flag& flag : set.flags()) {
    ABSL_RETURN_IF_ERROR(RefuseLostValues(flag, argv, app.remaining()));
  }
  ABSL_RETURN_IF_ERROR(RefuseUnknownArguments(app, usage));
  for (Flag& flag : set.flags()) {
    if (const CLI::Option& option = *app.get_option(flag.name); option.count() > 0) {
      ABSL_RETURN_IF_ERROR(ApplyCommandLine(flag, option)).SetPrepend() << flag.name << ": ";
    } else if (flag.alternative.empty() || app.count(flag.alternative) == 0) {
      ABSL_RETURN_IF_ERROR(ApplyEnvironment(flag));
    }
  }
  for (const Flag& flag : set.flags()) {
    if (!flag.required || !flag.values.empty()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat(flag.name, " is missing. See `", usage, " --help`."));
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<CommandChoice> ParseCommandLine(std::span<const char* const> argv,
                                               std::span<CommandSpec> commands) {
  CLI::App app("Baton: an LLM inference cluster. Start with `baton serve`.", "baton");
  SetConventions(app);
  for (const CommandSpec& command : commands) {
    CLI::App& subcommand = *app.add_subcommand(command.name, command.help);
    for (const Flag& flag : command.flags.flags()) Declare(subcommand, flag);
  }

  try {
    app.parse(static_cast<int>(argv.size()), argv.data());
  } catch (const CLI::CallForHelp&) {
    return CommandChoice{.text = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return CommandChoice{.text = absl::StrCat(version.what(), "\n")};
  } catch (const CLI::Error& error) {
    return absl::InvalidArgumentError(error.what());
  }
  ABSL_RETURN_IF_ERROR(RefuseUnknownArguments(app, "baton"));

  for (CommandSpec& command : commands) {
    const CLI::App& subcommand = *app.get_subcommand(command.name);
    if (!subcommand.parsed()) continue;
    ABSL_RETURN_IF_ERROR(SetFlags(subcommand, argv, command.flags));
    return CommandChoice{.command = &command};
  }
  return absl::InvalidArgumentError(absl::StrCat("a command is missing.\n\n", app.help()));
}

}  // namespace baton
