// The bytes of an HTTP/1 response around its body. Safe from any thread.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "services/http/server.h"
#include "services/security/cors.h"

namespace baton {

// What a request decides about the form of its response.
struct Framing {
  bool head_only = false;
  // HTTP/1.0 has no chunks; there a stream ends by closing the connection.
  bool can_chunk = true;
  bool keep_alive = false;
  // Empty for a request whose header could not be read.
  std::string request_id;
  HeaderFields cors_fields;
};

// `reason` is the phrase for the response's status. `length` is unset for a stream.
std::string FormatHead(const HttpResponse& response, std::string_view reason,
                       const Framing& framing, std::optional<size_t> length);

void AppendStreamPart(std::string_view data, bool last, const Framing& framing, std::string& wire);

}  // namespace baton
