// Keeps gRPC's own threads from interrupting the one that writes the streams.
#pragma once

#include <memory>

namespace baton {

// Starts gRPC's pool so that its threads, when woken, take an idle core or wait their turn. Each
// finished write wakes one, which on a busy host would otherwise preempt the writer for every
// token. Call it before any other use of gRPC, and keep the result for as long as gRPC is used.
[[nodiscard]] std::shared_ptr<void> StartPatientGrpcThreads();

}  // namespace baton
