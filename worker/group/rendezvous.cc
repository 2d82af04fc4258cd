#include "worker/group/rendezvous.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <poll.h>
#include <sys/random.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <list>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/log/check.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "worker/group/messages.pb.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;

constexpr size_t kNonceBytes = 32;
constexpr size_t kMaxJoinBytes = 16 << 10;
// Beyond this, the connection that has waited longest is dropped.
constexpr size_t kMaxApplicants = 64;
constexpr int kMaxLoggedRefusals = 100;
constexpr std::chrono::seconds kAttemptTimeout{10};
constexpr std::chrono::milliseconds kRetryPeriod{200};

// Proofs name their side, so that neither can be replayed as the other.
constexpr std::string_view kApplicantSide = "applicant";
constexpr std::string_view kMasterSide = "master";

std::string NewNonce() {
  std::string nonce(kNonceBytes, '\0');
  PCHECK(getentropy(nonce.data(), nonce.size()) == 0);
  return nonce;
}

std::string Prove(const std::string& token, std::string_view side, std::string_view nonces) {
  const std::string text = absl::StrCat(side, nonces);
  std::string proof(EVP_MD_get_size(EVP_sha256()), '\0');
  CHECK(HMAC(EVP_sha256(), token.c_str(), static_cast<int>(token.size()),
             reinterpret_cast<const uint8_t*>(text.data()), text.size(),
             reinterpret_cast<uint8_t*>(proof.data()), nullptr));
  return proof;
}

bool SameProof(std::string_view a, std::string_view b) {
  return a.size() == b.size() && CRYPTO_memcmp(a.data(), b.data(), a.size()) == 0;
}

// Having no token is having the empty one.
std::vector<std::string> TokensOf(const RendezvousOptions& options) {
  return options.tokens.empty() ? std::vector<std::string>(1) : options.tokens;
}

std::string MasterName(const RendezvousOptions& options) {
  return absl::StrCat(options.master_addr, " port ", options.master_port);
}

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

absl::StatusOr<AddressList> Resolve(const std::string& host, int port, int flags) {
  const addrinfo hints = {.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* list = nullptr;
  const int error = getaddrinfo(host.c_str(), absl::StrCat(port).c_str(), &hints, &list);
  if (error != 0) return absl::UnavailableError(gai_strerror(error));
  return AddressList(list, freeaddrinfo);
}

void SetOption(const Socket& socket, int level, int name, int value) {
  setsockopt(socket.descriptor(), level, name, &value, sizeof(value));
}

Socket OpenSocket(const addrinfo& address) {
  Socket opened(socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  // Accepted connections inherit it.
  SetOption(opened, IPPROTO_TCP, TCP_NODELAY, 1);
  return opened;
}

absl::StatusOr<Socket> Dial(const RendezvousOptions& options) {
  ABSL_ASSIGN_OR_RETURN(const AddressList list,
                        Resolve(options.master_addr, options.master_port, 0));
  int error = 0;
  for (const addrinfo* address = list.get(); address != nullptr; address = address->ai_next) {
    Socket socket = OpenSocket(*address);
    error = connect(socket.descriptor(), address->ai_addr, address->ai_addrlen) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      pollfd polled = {.fd = socket.descriptor(), .events = POLLOUT};
      socklen_t size = sizeof(error);
      error = ETIMEDOUT;
      if (poll(&polled, 1, MillisecondsUntil(Clock::now() + kAttemptTimeout)) > 0) {
        getsockopt(socket.descriptor(), SOL_SOCKET, SO_ERROR, &error, &size);
      }
    }
    if (error == 0) return socket;
  }
  return absl::UnavailableError(absl::ErrnoToStatus(error, "cannot connect").message());
}

// Unavailable if another attempt might succeed.
absl::StatusOr<Socket> Apply(const RendezvousOptions& options, int rank) {
  ABSL_ASSIGN_OR_RETURN(Socket socket, Dial(options));
  Connection connection(std::move(socket));
  const Deadline deadline = Clock::now() + kAttemptTimeout;
  ABSL_ASSIGN_OR_RETURN(const std::string greeting, connection.Await(kMaxJoinBytes, deadline));
  ranks::Challenge challenge;
  if (!challenge.ParseFromString(greeting) || challenge.nonce().size() != kNonceBytes) {
    return absl::UnavailableError("what listens there is not rank 0 of a group");
  }

  ranks::Application application;
  application.set_nonce(NewNonce());
  const std::string token = TokensOf(options).front();
  const std::string nonces = challenge.nonce() + application.nonce();
  application.set_proof(Prove(token, kApplicantSide, nonces));
  application.set_rank(rank);
  application.mutable_terms()->insert(options.terms.begin(), options.terms.end());
  connection.Send(application.SerializeAsString());

  ABSL_ASSIGN_OR_RETURN(const std::string answer, connection.Await(kMaxJoinBytes, deadline));
  ranks::Verdict verdict;
  if (verdict.ParseFromString(answer) && !verdict.refusal().empty()) {
    return absl::FailedPreconditionError(
        absl::StrCat("rank 0 refused rank ", rank, ": ", absl::CHexEscape(verdict.refusal())));
  }
  if (!SameProof(verdict.proof(), Prove(token, kMasterSide, nonces))) {
    return absl::PermissionDeniedError(
        absl::StrCat("what listens at ", MasterName(options), " does not know the worker token"));
  }
  return std::move(connection).Release();
}

struct Applicant {
  Connection connection;
  std::string nonce;
};

// Empty if there is nothing against it.
std::string FindObjection(const ranks::Application& application, const RendezvousOptions& options,
                          const std::set<int>& missing) {
  constexpr size_t kMaxQuotedBytes = 64;
  std::vector<std::string> differences;
  for (const auto& [name, own] : options.terms) {
    const auto found = application.terms().find(name);
    const std::string theirs = found == application.terms().end() ? "unknown" : found->second;
    if (theirs == own) continue;
    differences.push_back(absl::StrCat(name, " is ",
                                       absl::CHexEscape(theirs.substr(0, kMaxQuotedBytes)),
                                       " but must be ", own, " as on host 0"));
  }
  if (!differences.empty()) return absl::StrJoin(differences, "; ");
  return missing.contains(application.rank()) ? "" : "another host has that --node-rank";
}

ranks::Verdict Judge(const ranks::Application& application, const std::string& nonce,
                     const RendezvousOptions& options, const std::set<int>& missing) {
  const std::string nonces = nonce + application.nonce();
  ranks::Verdict verdict;
  verdict.set_refusal("its --worker-token is missing or differs from that of host 0");
  for (const std::string& token : TokensOf(options)) {
    if (!SameProof(application.proof(), Prove(token, kApplicantSide, nonces))) continue;
    verdict.set_refusal(FindObjection(application, options, missing));
    verdict.set_proof(Prove(token, kMasterSide, nonces));
  }
  return verdict;
}

// Returns whether it is done with the applicant.
bool Hear(Applicant& applicant, const RendezvousOptions& options, std::set<int>& missing,
          absl::FunctionRef<void(int, Socket)> on_joined) {
  const absl::StatusOr<std::optional<std::string>> bytes =
      applicant.connection.Receive(kMaxJoinBytes);
  if (bytes.ok() && !bytes->has_value()) return false;
  ranks::Application application;
  if (!bytes.ok() || !application.ParseFromString(**bytes)) return true;

  const ranks::Verdict verdict = Judge(application, applicant.nonce, options, missing);
  applicant.connection.Send(verdict.SerializeAsString());
  if (!verdict.refusal().empty()) {
    LOG_FIRST_N(WARNING, kMaxLoggedRefusals)
        << "Refused rank " << application.rank() << ": " << verdict.refusal();
    return true;
  }
  LOG(INFO) << "Rank " << application.rank() << " has joined";
  missing.erase(application.rank());
  on_joined(application.rank(), std::move(applicant.connection).Release());
  return true;
}

}  // namespace

absl::StatusOr<Socket> ListenForRanks(const RendezvousOptions& options) {
  // A name may mean a loopback address here and another one elsewhere, or not be published yet.
  const std::string own = options.master_addr == "localhost" ? "127.0.0.1" : options.master_addr;
  int error = 0;
  for (const std::string& host : {own, std::string("::"), std::string("0.0.0.0")}) {
    const absl::StatusOr<AddressList> list = Resolve(host, options.master_port, AI_NUMERICHOST);
    if (!list.ok()) continue;
    const addrinfo& address = **list;
    Socket socket = OpenSocket(address);
    SetOption(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.ai_family == AF_INET6) SetOption(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (bind(socket.descriptor(), address.ai_addr, address.ai_addrlen) == 0 &&
        listen(socket.descriptor(), SOMAXCONN) == 0) {
      LOG_IF(WARNING, options.tokens.empty() && !host.starts_with("127.") && host != "::1")
          << "Whoever reaches --master-port can join the group; set --worker-token on every host";
      return socket;
    }
    error = errno;
    if (error == EADDRINUSE || error == EACCES) break;
  }
  return absl::ErrnoToStatus(error,
                             absl::StrCat("cannot listen on --master-port ", options.master_port));
}

absl::Status AdmitRanks(const Socket& listener, const RendezvousOptions& options,
                        std::set<int> ranks, absl::FunctionRef<void(int, Socket)> on_joined) {
  LOG(INFO) << "Waiting for ranks " << absl::StrJoin(ranks, ", ") << " at " << MasterName(options);
  std::list<Applicant> applicants;
  while (!ranks.empty()) {
    const int timeout = MillisecondsUntil(options.deadline);
    if (timeout == 0) {
      return absl::DeadlineExceededError(absl::StrCat("ranks ", absl::StrJoin(ranks, ", "),
                                                      " did not join at ", MasterName(options),
                                                      " in time"));
    }
    std::vector<pollfd> polled = {{.fd = listener.descriptor(), .events = POLLIN}};
    for (const Applicant& applicant : applicants) {
      polled.push_back({.fd = applicant.connection.descriptor(), .events = POLLIN});
    }
    poll(polled.data(), polled.size(), timeout);
    for (auto next = applicants.begin(); next != applicants.end();) {
      next = Hear(*next, options, ranks, on_joined) ? applicants.erase(next) : std::next(next);
    }

    Socket socket(accept4(listener.descriptor(), nullptr, nullptr, SOCK_CLOEXEC));
    if (socket.descriptor() < 0) continue;
    if (applicants.size() == kMaxApplicants) applicants.pop_front();
    ranks::Challenge challenge;
    challenge.set_nonce(NewNonce());
    applicants.push_back({Connection(std::move(socket)), challenge.nonce()});
    applicants.back().connection.Send(challenge.SerializeAsString());
  }
  return absl::OkStatus();
}

absl::StatusOr<Socket> JoinAsRank(const RendezvousOptions& options, int rank) {
  for (bool first = true;; first = false) {
    absl::StatusOr<Socket> socket = Apply(options, rank);
    if (!absl::IsUnavailable(socket.status())) return socket;
    const std::string cause = absl::StrCat(MasterName(options), ": ", socket.status().message());
    if (Clock::now() >= options.deadline) {
      return absl::DeadlineExceededError("rank 0 did not answer in time at " + cause);
    }
    LOG_IF(INFO, first) << "Waiting for rank 0 at " << cause;
    std::this_thread::sleep_for(kRetryPeriod);
  }
}

}  // namespace baton
