// The ops that quantize weights. They enqueue on their back end's stream.
#pragma once

namespace baton {

class QuantizerOps {
 public:
  virtual ~QuantizerOps() = default;
};

}  // namespace baton
