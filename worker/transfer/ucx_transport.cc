#include "worker/transfer/ucx_transport.h"

#include <poll.h>
#include <ucp/api/ucp.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <list>
#include <map>
#include <span>
#include <string_view>
#include <thread>
#include <utility>

#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "worker/transfer/ucx_context.h"

namespace baton {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::milliseconds;

// Active message ids.
constexpr unsigned kMessageId = 0;
constexpr unsigned kChunkId = 1;

// Bounds a Poll, so that commands and copies get their turn during a long chunk.
constexpr int kMaxProgressCalls = 64;
// Not all of UCX's deferred work makes its descriptor readable, and none does if arming it failed.
constexpr milliseconds kMaxBlindSleep(10);
// How long operations get to end once their endpoints are closed.
constexpr milliseconds kShutdownTime(500);

// UCX pairs the nth endpoints that two workers make to each other, and does not tell one side when
// the other closes its own. So every active message's header opens with the sender's id and n
// (2 bytes, little-endian), and whoever sees a later generation than its own catches up.
constexpr size_t kStampBytes = kPeerIdBytes + 2;

// Of an endpoint's lanes, the one that rendezvous uses for this type of memory. UCX opens a lane
// beside the one for messages only if it can use it, and any such lane is faster than tcp.
std::string FindChunkTransport(ucp_ep_h endpoint, ucs_memory_type_t memory_type) {
  std::array<ucp_transport_entry_t, 64> lanes = {};
  ucp_ep_attr_t attributes = {.field_mask = UCP_EP_ATTR_FIELD_TRANSPORTS};
  attributes.transports = {lanes.data(), lanes.size(), sizeof(ucp_transport_entry_t)};
  if (ucp_ep_query(endpoint, &attributes) != UCS_OK) return "";

  const bool on_host = memory_type == UCS_MEMORY_TYPE_HOST;
  const auto rank = [on_host](const ucp_transport_entry_t& lane) {
    const std::string_view name = lane.transport_name;
    if (name.starts_with("cuda")) return !on_host && name == "cuda_ipc" ? 3 : 0;
    if (name == "cma") return on_host ? 3 : 0;
    return name == "tcp" ? 1 : 2;
  };
  const std::span used(lanes.data(), attributes.transports.num_entries);
  return used.empty() ? "" : std::ranges::max(used, {}, rank).transport_name;
}

bool IsRendezvous(const ucp_am_recv_param_t& params) {
  return (params.recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV) != 0;
}

// Needs nothing of the peer. The endpoint's operations complete, with an error, in later progress.
void ForceClose(ucp_ep_h endpoint) {
  const ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                      .flags = UCP_EP_CLOSE_FLAG_FORCE};
  ucs_status_ptr_t request = ucp_ep_close_nbx(endpoint, &params);
  if (UCS_PTR_IS_PTR(request)) ucp_request_free(request);
}

class Transport final : public UcxTransport {
 public:
  Transport(const UcxOptions& options, UcxContext ucx)
      : staging_(static_cast<char*>(options.staging)),
        block_bytes_(options.block_bytes),
        ucx_(std::move(ucx)),
        id_(*PeerIdOf(ucx_.address)) {}

  ~Transport() override {
    while (!arrivals_.empty()) Perform(DropChunk{arrivals_.begin()->first});
    for (auto& [id, link] : links_) Close(link);
    const Clock::time_point give_up = Clock::now() + kShutdownTime;
    while (!operations_.empty() && Clock::now() < give_up) Poll();
    // What it still completes calls back into the other members.
    ucx_.worker.reset();
  }

  absl::Status Listen() {
    ABSL_RETURN_IF_ERROR(SetHandler(kMessageId, OnMessage));
    return SetHandler(kChunkId, OnChunk);
  }

  const std::string& address() const override { return ucx_.address; }
  const std::string& chunk_transport() const override { return chunk_transport_; }

  void Perform(SendMessage action) override {
    Operation& send = Begin(Kind::kMessage, std::move(action.peer));
    send.message = std::move(action.bytes);
    ucp_ep_h endpoint = Stamp(send);
    if (endpoint == nullptr) return;
    const ucp_request_param_t params = SendParams(send, UCP_AM_SEND_FLAG_EAGER);
    Track(send, ucp_am_send_nbx(endpoint, kMessageId, send.header.data(), send.header.size(),
                                send.message.data(), send.message.size(), &params));
  }

  void Perform(SendChunk action) override {
    Operation& send = Begin(Kind::kSend, std::move(action.peer));
    send.slot = action.slot;
    ucp_ep_h endpoint = Stamp(send);
    if (endpoint == nullptr) return;
    send.header += action.header;
    ucp_request_param_t params = SendParams(send, UCP_AM_SEND_FLAG_RNDV);
    params.op_attr_mask |= UCP_OP_ATTR_FIELD_MEMH;
    params.memh = ucx_.memory.get();
    Track(send, ucp_am_send_nbx(endpoint, kChunkId, send.header.data(), send.header.size(),
                                SlotData(action.slot), action.num_bytes, &params));
  }

  void Perform(ReceiveChunk action) override {
    Operation& receive = Begin(Kind::kReceive, std::move(action.peer));
    receive.slot = action.slot;
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FIELD_MEMH,
                                  .user_data = &receive,
                                  .memh = ucx_.memory.get()};
    params.cb.recv_am = [](void* request, ucs_status_t status, size_t, void* operation) {
      OnComplete(request, status, operation);
    };
    Track(receive, ucp_am_recv_data_nbx(worker(), TakeArrival(action.ticket), SlotData(action.slot),
                                        action.num_bytes, &params));
  }

  void Perform(DropChunk action) override {
    ucp_am_data_release(worker(), TakeArrival(action.ticket));
  }

  void Perform(Disconnect action) override {
    Link* link = FindOpenLink(action.peer);
    if (link == nullptr) return;
    Close(*link);
    // A peer that is only frozen learns from this, when it wakes, that its endpoint is dead.
    Perform(SendMessage{.peer = std::move(action.peer)});
  }

  std::vector<NetworkEvent> Poll() override {
    busy_ = true;
    for (int i = 0; i < kMaxProgressCalls && busy_; ++i) busy_ = ucp_worker_progress(worker()) > 0;
    for (Link* link : std::exchange(failed_links_, {})) Close(*link);
    operations_.remove_if([this](const Operation& operation) { return Finish(operation); });
    return std::exchange(events_, {});
  }

  void Wait(std::optional<HandoffTime> deadline) override {
    if (busy_ || !events_.empty()) return;
    // A device copy takes less time than being woken for it.
    if (ucx_.memory_type != UCS_MEMORY_TYPE_HOST && IsUnderWay(Kind::kReceive)) {
      std::this_thread::yield();
      return;
    }
    const ucs_status_t armed = ucp_worker_arm(worker());
    if (armed == UCS_ERR_BUSY) return;

    const Clock::time_point now = Clock::now();
    if (armed != UCS_OK || IsUnderWay(Kind::kSend) || IsUnderWay(Kind::kReceive)) {
      deadline = std::min(deadline.value_or(HandoffTime::max()), now + kMaxBlindSleep);
    }
    int timeout_ms = -1;
    if (deadline) {
      const milliseconds left = std::chrono::ceil<milliseconds>(*deadline - now);
      timeout_ms = static_cast<int>(std::clamp<int64_t>(left.count(), 0, 60'000));
    }
    pollfd descriptor = {.fd = ucx_.event_fd, .events = POLLIN};
    poll(&descriptor, 1, timeout_ms);
  }

  void Wake() override { ucp_worker_signal(worker()); }

 private:
  enum class Kind : uint8_t { kMessage, kSend, kReceive };

  // Lives until UCX has completed it.
  struct Operation {
    Kind kind = Kind::kMessage;
    std::string peer;
    std::string header;
    std::string message;
    int slot = 0;
    ucs_status_t status = UCS_INPROGRESS;
    // Its endpoint has been closed, or could not be made.
    bool disconnected = false;
  };

  // What is known of a peer. It outlives its endpoints, as UCX's count of them does.
  struct Link {
    // Both are set while there is an endpoint.
    std::string address;
    ucp_ep_h endpoint = nullptr;
    // How many endpoints each side has made to the other.
    int generation = 0;
    int peer_generation = 0;
  };

  ucp_worker_h worker() const { return ucx_.worker.get(); }
  char* SlotData(int slot) const { return staging_ + slot * block_bytes_; }
  void* TakeArrival(uint64_t ticket) { return arrivals_.extract(ticket).mapped(); }
  bool IsUnderWay(Kind kind) const {
    return std::ranges::find(operations_, kind, &Operation::kind) != operations_.end();
  }

  absl::Status SetHandler(unsigned id, ucp_am_recv_callback_t callback) {
    const ucp_am_handler_param_t params = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = id,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = callback,
        .arg = this};
    return FromUcx(ucp_worker_set_am_recv_handler(worker(), &params), "Setting a UCX handler");
  }

  static ucs_status_t OnMessage(void* self, const void* header, size_t header_length, void* data,
                                size_t length, const ucp_am_recv_param_t* params) {
    if (IsRendezvous(*params) || header_length != kStampBytes) return UCS_OK;
    Transport& transport = *static_cast<Transport*>(self);
    transport.ReadStamp({static_cast<const char*>(header), header_length});
    if (length == 0) return UCS_OK;
    transport.events_.emplace_back(MessageArrived{{static_cast<const char*>(data), length}});
    return UCS_OK;
  }

  static ucs_status_t OnChunk(void* self, const void* header, size_t header_length, void* data,
                              size_t length, const ucp_am_recv_param_t* params) {
    if (!IsRendezvous(*params) || header_length < kStampBytes) return UCS_OK;
    Transport& transport = *static_cast<Transport*>(self);
    const std::string_view bytes(static_cast<const char*>(header), header_length);
    transport.ReadStamp(bytes);
    const uint64_t ticket = transport.next_ticket_++;
    transport.arrivals_[ticket] = data;
    transport.events_.emplace_back(
        ChunkArrived{ticket, std::string(bytes.substr(kStampBytes)), length});
    return UCS_INPROGRESS;  // Keeps the descriptor.
  }

  static void OnComplete(void* request, ucs_status_t status, void* operation) {
    static_cast<Operation*>(operation)->status = status;
    ucp_request_free(request);
  }

  static void OnEndpointError(void* self, ucp_ep_h endpoint, ucs_status_t status) {
    Transport& transport = *static_cast<Transport*>(self);
    for (auto& [id, link] : transport.links_) {
      if (link.endpoint != endpoint) continue;
      // Also how an idle connection ends when its peer exits, so it is no warning.
      LOG(INFO) << "A hand-off connection ended: " << ucs_status_string(status);
      transport.events_.emplace_back(PeerFailed{link.address, FromUcx(status, "UCX")});
      transport.failed_links_.push_back(&link);
    }
  }

  static ucp_request_param_t SendParams(Operation& send, uint32_t flags) {
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                  UCP_OP_ATTR_FIELD_USER_DATA |
                                                  UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = flags,
                                  .user_data = &send};
    params.cb.send = OnComplete;
    return params;
  }

  Operation& Begin(Kind kind, std::string peer) {
    busy_ = true;
    return operations_.emplace_back(Operation{.kind = kind, .peer = std::move(peer)});
  }

  // UCX calls back only if it has returned a request.
  static void Track(Operation& operation, ucs_status_ptr_t request) {
    if (!UCS_PTR_IS_PTR(request)) operation.status = UCS_PTR_STATUS(request);
  }

  // The failure precedes the message, so that only the transfers before it end.
  void ReadStamp(std::string_view header) {
    Link& link = links_[std::string(header.substr(0, kPeerIdBytes))];
    const int generation = static_cast<uint8_t>(header[kPeerIdBytes]) |
                           static_cast<uint8_t>(header[kPeerIdBytes + 1]) << 8;
    if (generation <= link.peer_generation) return;
    const bool was_current = link.peer_generation <= link.generation;
    link.peer_generation = generation;
    if (link.endpoint != nullptr && was_current && generation > link.generation) {
      ReportFailure(link.address, absl::UnavailableError("The peer gave up on its connection"));
    }
  }

  // Starts the send's header and returns its endpoint, or else fails it and returns null.
  ucp_ep_h Stamp(Operation& send) {
    const std::optional<std::string> id = PeerIdOf(send.peer);
    const ucs_status_t status = id ? Connect(links_[*id], send.peer) : UCS_ERR_INVALID_ADDR;
    if (status != UCS_OK) {
      send.status = status;
      send.disconnected = true;
      ReportFailure(send.peer, FromUcx(status, "Connecting with UCX"));
      return nullptr;
    }
    const Link& link = links_[*id];
    send.header = id_;
    send.header.push_back(static_cast<char>(link.generation));
    send.header.push_back(static_cast<char>(link.generation >> 8));
    return link.endpoint;
  }

  ucs_status_t Connect(Link& link, const std::string& address) {
    const ucp_ep_params_t params = {
        .field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                      UCP_EP_PARAM_FIELD_ERR_HANDLER,
        .address = reinterpret_cast<const ucp_address_t*>(address.data()),
        .err_mode = UCP_ERR_HANDLING_MODE_PEER,
        .err_handler = {OnEndpointError, this}};
    while (link.endpoint == nullptr) {
      ++link.generation;
      ucp_ep_h endpoint = nullptr;
      const ucs_status_t status = ucp_ep_create(worker(), &params, &endpoint);
      if (status != UCS_OK) return status;
      if (link.generation < link.peer_generation) {
        ForceClose(endpoint);
        continue;
      }
      link.endpoint = endpoint;
      link.address = address;
    }
    return UCS_OK;
  }

  Link* FindOpenLink(const std::string& address) {
    const auto found = links_.find(PeerIdOf(address).value_or(""));
    return found == links_.end() || found->second.endpoint == nullptr ? nullptr : &found->second;
  }

  void Close(Link& link) {
    if (link.endpoint == nullptr) return;
    for (Operation& operation : operations_) {
      if (operation.peer == link.address) operation.disconnected = true;
    }
    link.address = std::string();
    ForceClose(std::exchange(link.endpoint, nullptr));
    busy_ = true;
  }

  void ReportFailure(const std::string& peer, absl::Status status) {
    LOG(WARNING) << "Hand-off: " << status.message();
    events_.emplace_back(PeerFailed{peer, std::move(status)});
  }

  // Reports the operation if it is complete.
  bool Finish(const Operation& operation) {
    if (operation.status == UCS_INPROGRESS) return false;
    // The loss of a connection is reported once, not for each of its operations.
    const bool connected = !operation.disconnected;
    if (operation.kind == Kind::kMessage) {
      if (operation.status != UCS_OK && connected) {
        ReportFailure(operation.peer, FromUcx(operation.status, "Sending a message with UCX"));
      }
      return true;
    }
    const bool sent = operation.kind == Kind::kSend;
    absl::Status status =
        FromUcx(operation.status, sent ? "Sending a chunk with UCX" : "Receiving a chunk with UCX");
    LOG_IF(WARNING, !status.ok() && connected) << "Hand-off: " << status.message();
    if (status.ok()) NoteTransport(operation.peer);
    if (sent) {
      events_.emplace_back(ChunkSent{operation.slot, std::move(status)});
    } else {
      events_.emplace_back(ChunkReceived{operation.slot, std::move(status)});
    }
    return true;
  }

  void NoteTransport(const std::string& peer) {
    const Link* link = FindOpenLink(peer);
    if (link == nullptr) return;
    std::string name = FindChunkTransport(link->endpoint, ucx_.memory_type);
    if (name.empty() || name == chunk_transport_) return;
    LOG(INFO) << "KV blocks move over " << name << " (" << ucs_memory_type_names[ucx_.memory_type]
              << " memory)";
    chunk_transport_ = std::move(name);
  }

  char* const staging_;
  const size_t block_bytes_;
  UcxContext ucx_;
  const std::string id_;

  // By the peer's id.
  std::map<std::string, Link> links_;
  // To be closed once UCX's callback has returned.
  std::vector<Link*> failed_links_;
  std::list<Operation> operations_;
  // UCX's descriptors of the chunks that wait at their senders, by ticket.
  std::map<uint64_t, void*> arrivals_;
  uint64_t next_ticket_ = 0;
  std::vector<NetworkEvent> events_;
  // Whether UCX may have work that no event will announce.
  bool busy_ = false;
  std::string chunk_transport_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<UcxTransport>> UcxTransport::Create(const UcxOptions& options) {
  ABSL_ASSIGN_OR_RETURN(UcxContext ucx,
                        UcxContext::Create(options.host, options.staging,
                                           options.staging_blocks * options.block_bytes));
  auto transport = std::make_unique<Transport>(options, std::move(ucx));
  ABSL_RETURN_IF_ERROR(transport->Listen());
  return transport;
}

}  // namespace baton
