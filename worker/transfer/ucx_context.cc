#include "worker/transfer/ucx_context.h"

#include <arpa/inet.h>
#include <netinet/in.h>
#include <ucs/debug/debug.h>
#include <uct/api/uct.h>

#include <csignal>
#include <cstdint>
#include <cstdlib>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace baton {
namespace {

struct Setting {
  const char* name;  // Without "UCX_".
  const char* value;
};

constexpr Setting kSettings[] = {
    // The receiver reads each chunk. Were the sender to write it, one that froze could wake and
    // write a slot that has been reused: closing an endpoint does not unmap cuda_ipc or cma memory.
    {"RNDV_SCHEME", "get_zcopy"},
    // Without NVLink, UCX silently turns these reads off.
    {"CUDA_IPC_ENABLE_GET_ZCOPY", "on"},
    // UCX shuns cma because a read may come after the sender has given up. Seals cover that.
    {"CMA_MEMORY_INVALIDATE", "y"},
    // All senders share one shared-memory queue, and one that dies or freezes while writing to it
    // blocks the rest. Without it, messages on one host go by tcp and chunks by cma or cuda_ipc.
    {"TLS", "^mm"},
    // Lets an operator's UCX_TLS bring that queue back.
    {"MM_ERROR_HANDLING", "y"},
    // Connecting over a cut link would otherwise block for minutes.
    {"TCP_CONN_NB", "y"},
    // One buffer is registered once, so these caches would only patch mmap and cudaMalloc.
    {"RCACHE_ENABLE", "n"},
    {"MEMTYPE_CACHE", "n"},
};

bool OperatorHasSet(std::string_view name) {
  return std::getenv(absl::StrCat("UCX_", name).c_str()) != nullptr;
}

// UCX takes signals as its library loads, before any setting of ours can reach it. This gives them
// back before main installs handlers of its own.
[[gnu::constructor]] void RestoreSignals() {
  if (!OperatorHasSet("DEBUG_SIGNO")) ucs_debug_disable_signal(SIGHUP);
}

bool IsLoopback(const std::string& host) {
  in_addr v4 = {};
  if (inet_pton(AF_INET, host.c_str(), &v4) == 1) return ntohl(v4.s_addr) >> 24 == IN_LOOPBACKNET;
  return host == "localhost" || host == "::1" || host == "[::1]";
}

// 64-bit FNV-1a, in hexadecimal.
std::string Digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return absl::StrCat(absl::Hex(hash, absl::kZeroPad16));
}

absl::StatusOr<ucp_context_h> Initialize(const std::string& host) {
  // Loads the transports' modules, without which UCX does not know their settings.
  uct_component_h* components = nullptr;
  unsigned num_components = 0;
  ABSL_RETURN_IF_ERROR(
      FromUcx(uct_query_components(&components, &num_components), "Loading UCX's transports"));
  uct_release_component_list(components);

  ucp_config_t* config = nullptr;
  ABSL_RETURN_IF_ERROR(
      FromUcx(ucp_config_read(nullptr, nullptr, &config), "Reading the UCX_* variables"));
  const absl::Cleanup release = [config] { ucp_config_release(config); };
  const auto apply = [config](const Setting& setting) {
    // Fails only for the setting of a transport that this host lacks.
    if (!OperatorHasSet(setting.name)) ucp_config_modify(config, setting.name, setting.value);
  };
  for (const Setting& setting : kSettings) apply(setting);
  if (IsLoopback(host)) apply({"NET_DEVICES", "lo"});

  const ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                               .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP};
  ucp_context_h context = nullptr;
  ABSL_RETURN_IF_ERROR(FromUcx(ucp_init(&params, config, &context), "Starting UCX"));
  return context;
}

absl::Status Register(void* staging, size_t staging_bytes, UcxContext& ucx) {
  ucp_context_h context = ucx.context.get();
  const ucp_mem_map_params_t params = {
      .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
      .address = staging,
      .length = staging_bytes};
  ucp_mem_h memory = nullptr;
  ABSL_RETURN_IF_ERROR(
      FromUcx(ucp_mem_map(context, &params, &memory), "Registering the hand-off buffer with UCX"));
  ucx.memory = {memory, [context](ucp_mem_h mapped) { ucp_mem_unmap(context, mapped); }};

  ucp_mem_attr_t attributes = {.field_mask = UCP_MEM_ATTR_FIELD_MEM_TYPE};
  ABSL_RETURN_IF_ERROR(
      FromUcx(ucp_mem_query(memory, &attributes), "Asking UCX for the hand-off buffer's type"));
  ucx.memory_type = attributes.mem_type;
  return absl::OkStatus();
}

absl::Status CreateWorker(UcxContext& ucx) {
  const ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                      .thread_mode = UCS_THREAD_MODE_SINGLE};
  ucp_worker_h worker = nullptr;
  ABSL_RETURN_IF_ERROR(
      FromUcx(ucp_worker_create(ucx.context.get(), &params, &worker), "Creating a UCX worker"));
  ucx.worker = {worker, ucp_worker_destroy};
  ABSL_RETURN_IF_ERROR(
      FromUcx(ucp_worker_get_efd(worker, &ucx.event_fd), "Asking UCX for its event descriptor"));

  ucp_worker_attr_t attributes = {.field_mask = UCP_WORKER_ATTR_FIELD_ADDRESS};
  ABSL_RETURN_IF_ERROR(
      FromUcx(ucp_worker_query(worker, &attributes), "Asking UCX for its address"));
  ucx.address.assign(reinterpret_cast<const char*>(attributes.address), attributes.address_length);
  ucp_worker_release_address(worker, attributes.address);
  ucx.address += Digest(ucx.address);
  return absl::OkStatus();
}

}  // namespace

absl::Status FromUcx(ucs_status_t status, std::string_view what) {
  if (status == UCS_OK) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat(what, ": ", ucs_status_string(status)));
}

absl::StatusOr<UcxContext> UcxContext::Create(const std::string& host, void* staging,
                                              size_t staging_bytes) {
  UcxContext ucx;
  ABSL_ASSIGN_OR_RETURN(ucp_context_h context, Initialize(host));
  ucx.context = {context, ucp_cleanup};
  ABSL_RETURN_IF_ERROR(Register(staging, staging_bytes, ucx));
  ABSL_RETURN_IF_ERROR(CreateWorker(ucx));
  return ucx;
}

std::optional<std::string> PeerIdOf(std::string_view address) {
  if (address.size() <= kPeerIdBytes) return std::nullopt;
  std::string digest = Digest(address.substr(0, address.size() - kPeerIdBytes));
  if (!address.ends_with(digest)) return std::nullopt;
  return digest;
}

}  // namespace baton
