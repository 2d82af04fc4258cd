// Bounds what XGrammar does with a user's grammar, and turns its exceptions into statuses.
//
// XGrammar cannot be told to stop. But it allocates all the time, and the build sends those calls
// here, where they throw once the time is up or the stack is nearly full. Safe from any thread.
#pragma once

#include <chrono>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace baton {

// Runs `work`, and takes the CPU time of this thread that it used off `allowance`. Fails with
// DEADLINE_EXCEEDED if none is left, or with INVALID_ARGUMENT and what XGrammar has to say. After a
// failure, the objects that `work` was changing can only be destroyed.
absl::Status RunXgrammar(std::chrono::nanoseconds& allowance, absl::FunctionRef<void()> work);

}  // namespace baton
