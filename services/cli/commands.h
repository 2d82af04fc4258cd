// The commands of `baton`, and their options as plain structs; docs/cli.md is their manual. A field
// is the flag of the same name. A command runs on the main thread, and returns when it is done or,
// for a server, when it was told to stop.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "router/router.h"
#include "services/bench/load_generator.h"
#include "services/grpc/address.h"
#include "services/security/options.h"
#include "worker/engine/engine_options.h"

namespace baton {

inline constexpr char kDefaultTarget[] = "127.0.0.1:50051";
inline constexpr double kDefaultDrainSeconds = 30;

struct ModelSource {
  // A Hugging Face name, a folder or a .gguf file.
  std::string model;
  std::string revision;
};

struct ListenOptions {
  std::string host = "127.0.0.1";
  int port = 8000;
  int grpc_port = 50051;
  std::string metrics_prefix = "baton_";
  ServerSecurity security;
  // How a router reaches its workers.
  ClientSecurity worker_links;
};

struct ModelOptions {
  ModelSource source;
  // A file, or the template itself.
  std::string chat_template;
  // The folder and the template's text are filled in from the fields above.
  EngineOptions engine;
};

struct ServeCommand {
  ListenOptions listen;
  RouterOptions router;
  ModelOptions model;
  int workers = 1;
  // One per worker, as --role spells them; or none.
  std::vector<std::string> roles;
  double drain_timeout = kDefaultDrainSeconds;
  // The flags that were set, here or in the environment, and that every worker should get.
  std::vector<std::string> worker_flags;
  // The environment variables of its own flags and a worker's, which its workers must not see.
  std::vector<std::string> worker_variables;
  // What they get in their place, as NAME=value: secrets, which a command line would show to all.
  std::vector<std::string> worker_environment;
};

struct RouterCommand {
  ListenOptions listen;
  RouterOptions router;
  std::vector<WorkerTarget> workers;
  double drain_timeout = kDefaultDrainSeconds;
};

struct WorkerCommand {
  // A free HTTP port, so that workers share a host with a router by naming a gRPC port alone.
  ListenOptions listen = {.port = 0};
  ModelOptions model;
  double drain_timeout = kDefaultDrainSeconds;
};

struct StatusCommand {
  std::string target = kDefaultTarget;
  ClientSecurity security;
  bool json = false;
};

struct DrainCommand {
  std::string target = kDefaultTarget;
  ClientSecurity security;
  // Its address or id.
  std::string worker;
};

struct ChatCommand {
  std::string target = kDefaultTarget;
  ClientSecurity security;
  std::string model;
  // Unset means standard input.
  std::optional<std::string> message;
  std::string system_prompt;
  std::optional<float> temperature;
  std::optional<int32_t> max_tokens;
  std::optional<int64_t> seed;
};

struct PullCommand {
  ModelSource source;
};

struct TokenizeCommand {
  ModelSource source;
  bool no_special = false;
  bool json = false;
};

struct BenchCommand {
  LoadOptions load;
  bool json = false;
};

absl::Status Run(const ServeCommand& command);
absl::Status Run(const RouterCommand& command);
absl::Status Run(const WorkerCommand& command);
absl::Status Run(const StatusCommand& command);
absl::Status Run(const DrainCommand& command);
absl::Status Run(const ChatCommand& command);
absl::Status Run(const PullCommand& command);
absl::Status Run(const TokenizeCommand& command);
absl::Status Run(const BenchCommand& command);

}  // namespace baton
