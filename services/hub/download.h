// Brings one file into the cache. It appears in its snapshot only when it is whole, checked and on
// disk; until then its bytes are kept for the next try. Threads and processes may ask for the same
// file at once: one downloads it, and the rest wait.
#pragma once

#include "absl/status/status.h"
#include "services/hub/cache.h"
#include "services/hub/hub.h"
#include "services/hub/remote_repo.h"

namespace baton::hub {

absl::Status Download(const RemoteFile& file, RemoteRepo& remote, const RepoCache& cache,
                      const HubOptions& options);

}  // namespace baton::hub
