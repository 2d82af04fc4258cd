// Starts UCX with the settings that the hand-off relies on. An operator's UCX_* variables override
// them. For one thread, which must be able to use the staging memory.
#pragma once

#include <ucp/api/ucp.h>

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace baton {

// OK, or Unavailable with `what` failed and UCX's own words for why.
absl::Status FromUcx(ucs_status_t status, std::string_view what);

struct UcxContext {
  template <typename Handle>
  using Owner = std::unique_ptr<std::remove_pointer_t<Handle>, std::function<void(Handle)>>;

  // On a loopback `host`, no other network device is used.
  static absl::StatusOr<UcxContext> Create(const std::string& host, void* staging,
                                           size_t staging_bytes);

  Owner<ucp_context_h> context;
  // The staging buffer's registration.
  Owner<ucp_mem_h> memory;
  ucs_memory_type_t memory_type = UCS_MEMORY_TYPE_HOST;
  Owner<ucp_worker_h> worker;
  int event_fd = -1;
  // UCX's address, then its digest.
  std::string address;
};

inline constexpr size_t kPeerIdBytes = 16;

// The digest that ends an address, as a short name for it. Unset if the address is damaged: UCX
// reads one without knowing its length, and must not be given that.
std::optional<std::string> PeerIdOf(std::string_view address);

}  // namespace baton
