// Usage: fuzz_seeded TARGET CORPUS COUNT LAST_INPUT
//
// Runs a target on every file of CORPUS and then on COUNT mutants of them, always the same ones.
// Each is first written to LAST_INPUT. Prints how many files and how many mutants were accepted.
#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <set>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/log/globals.h"
#include "tests/fuzz/mutate.h"
#include "tests/fuzz/targets.h"

namespace {

void MutateBytes(std::string& bytes, std::mt19937& random) {
  const auto offset = [&] { return random() % (bytes.size() + 1); };
  const size_t at = offset();
  const size_t length = 1 + random() % 8;
  const auto choice = random() % 4;
  if (choice == 0) {
    bytes.erase(at, length);
  } else if (choice == 1) {
    bytes.insert(at, bytes.substr(offset(), length));
  } else {
    bytes.replace(at, 1, 1, static_cast<char>(choice == 2 ? random() : random() % 3 - 1));
  }
}

}  // namespace

int main(int argc, char** argv) {
  CHECK_EQ(argc, 5);
  absl::SetMinLogLevel(absl::LogSeverityAtLeast::kError);
  const baton::FuzzTarget target = baton::FindFuzzTarget(argv[1]);
  const auto run = [&](const std::string& input) {
    std::filesystem::remove(argv[4]);  // Truncating it would make ext4 wait for the disk.
    std::ofstream(argv[4], std::ios::binary) << input;
    return target(input);
  };

  std::vector<std::string> seeds;
  const std::filesystem::directory_iterator folder(argv[2]);
  for (const auto& path : std::set<std::filesystem::path>(begin(folder), end(folder))) {
    std::ifstream file(path, std::ios::binary);
    seeds.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>());
  }
  std::cout << std::ranges::count_if(seeds, run) << "\n";

  std::mt19937 random;
  int accepted = 0;
  for (int count = std::stoi(argv[3]); count > 0; --count) {
    std::string input = seeds[random() % seeds.size()];
    for (auto changes = 1 + random() % 3; changes > 0; --changes) {
      baton::Mutate(input, random, [&](std::string& bytes) { MutateBytes(bytes, random); });
    }
    accepted += run(input);
  }
  std::cout << accepted << "\n";
}
