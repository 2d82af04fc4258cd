// hub_tool MODEL [--refresh] [--no-weights] [--revision=REVISION]: resolves a model for
// hub_test.py, with short pauses between retries. Prints a JSON line for each progress report, then
// the result.
#include <chrono>
#include <iostream>
#include <string_view>

#include "absl/log/check.h"
#include "absl/strings/strip.h"
#include "proto/json.h"
#include "services/hub/hub.h"

int main(int argc, char** argv) {
  CHECK_GE(argc, 2);
  const auto print = [](const baton::Json& line) {
    std::cout << baton::DumpJson(line) << '\n' << std::flush;
  };
  baton::HubOptions options = baton::HubOptions::FromEnvironment();
  options.first_retry_delay = std::chrono::milliseconds(1);
  options.on_progress = [&](const baton::DownloadProgress& progress) {
    print({{"file", progress.file},
           {"done", progress.bytes_done},
           {"total", progress.bytes_total},
           {"waiting", progress.waiting}});
  };
  for (int i = 2; i < argc; ++i) {
    std::string_view flag = argv[i];
    if (flag == "--refresh") {
      options.refresh = true;
    } else if (flag == "--no-weights") {
      options.weights = false;
    } else {
      CHECK(absl::ConsumePrefix(&flag, "--revision=")) << flag;
      options.revision = flag;
    }
  }
  const auto folder = baton::ResolveModel(argv[1], options);
  print({{"code", absl::StatusCodeToString(folder.status().code())},
         {"message", folder.status().message()},
         {"folder", folder.value_or("").string()}});
}
