// The built-in page: a chat and the cluster's status. Its files are those of this folder.
#pragma once

#include <vector>

#include "services/http/server.h"

namespace baton {

// index.html at /, and the other files under /page/.
std::vector<HttpRoute> PageRoutes();

}  // namespace baton
