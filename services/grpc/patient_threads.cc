#include "services/grpc/patient_threads.h"

#include <sched.h>

#include <thread>

#include "grpc/event_engine/event_engine.h"

namespace baton {

std::shared_ptr<void> StartPatientGrpcThreads() {
  std::shared_ptr<void> engine;
  // Threads inherit the policy of their maker, and the pool's later ones are made by its first.
  std::thread([&engine] {
    const sched_param no_priority = {};
    // Where this is forbidden, tokens only cost more.
    sched_setscheduler(0, SCHED_BATCH, &no_priority);
    engine = grpc_event_engine::experimental::GetDefaultEventEngine();
  }).join();
  return engine;
}

}  // namespace baton
