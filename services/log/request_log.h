// The log's one line per request, which holds none of the request's text, and the id by which a
// client finds it. Safe from any thread.
#pragma once

#include <string>
#include <string_view>

namespace baton {

struct RequestStats;

// The header, and the metadata key, that carries the id in both directions.
inline constexpr char kRequestIdHeader[] = "x-request-id";

// The id that a client or its gateway has offered, if that is fit for a header and a log; otherwise
// a random one.
std::string ChooseRequestId(std::string_view offered);

// On, unless this turns it off.
void SetRequestLogging(bool enabled);

void LogRequest(std::string_view model, const RequestStats& stats);

}  // namespace baton
