#include "services/http/framing.h"

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace baton {

std::string FormatHead(const HttpResponse& response, std::string_view reason,
                       const Framing& framing, std::optional<size_t> length) {
  std::string head = absl::StrCat(
      "HTTP/1.1 ", response.status, " ", reason,
      "\r\nDate: ", absl::FormatTime("%a, %d %b %Y %H:%M:%S GMT", absl::Now(), absl::UTCTimeZone()),
      "\r\nContent-Type: ", response.content_type,
      "\r\nConnection: ", framing.keep_alive ? "keep-alive" : "close", "\r\n");
  if (!framing.request_id.empty()) {
    absl::StrAppend(&head, "X-Request-Id: ", framing.request_id, "\r\n");
  }
  if (length) {
    absl::StrAppend(&head, "Content-Length: ", *length, "\r\n");
  } else if (framing.can_chunk) {
    head += "Transfer-Encoding: chunked\r\n";
  }
  for (const HeaderFields* fields : {&framing.cors_fields, &response.headers}) {
    for (const auto& [name, value] : *fields) absl::StrAppend(&head, name, ": ", value, "\r\n");
  }
  head += "\r\n";
  return head;
}

void AppendStreamPart(std::string_view data, bool last, const Framing& framing, std::string& wire) {
  if (framing.head_only) return;
  if (!framing.can_chunk) {
    wire += data;
    return;
  }
  if (!data.empty()) absl::StrAppend(&wire, absl::Hex(data.size()), "\r\n", data, "\r\n");
  if (last) wire += "0\r\n\r\n";
}

}  // namespace baton
