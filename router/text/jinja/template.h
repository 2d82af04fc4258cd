// Jinja as transformers sets it up for chat templates: the immutable sandbox, trim_blocks,
// lstrip_blocks, loop controls, {% generation %}, raise_exception, strftime_now and its own tojson.
// A Template is immutable: any number of threads may render it, and may share the variables too.
#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "proto/json.h"
#include "router/text/jinja/budget.h"
#include "router/text/jinja/text.h"
#include "router/text/jinja/value.h"

namespace baton::jinja {

struct Statement;

// Every failure is INVALID_ARGUMENT. It names the line, unless the template raised it.
class Template {
 public:
  static absl::StatusOr<Template> Compile(std::string_view source);

  // `now` is the time that strftime_now prints, in the local zone.
  absl::StatusOr<Text> Render(const Dict& variables, absl::Time now,
                              const Limits& limits = {}) const;

 private:
  explicit Template(std::shared_ptr<const std::vector<Statement>> body) : body_(std::move(body)) {}

  std::shared_ptr<const std::vector<Statement>> body_;
};

// What Python's json.loads makes of `json`. Every string and key has the given origin.
Value FromJson(const Json& json, Origin origin, Budget& budget);

}  // namespace baton::jinja
