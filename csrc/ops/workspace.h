// Scratch memory on one device, handed out in order and taken back all at once.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

namespace slimstep::ops {

class Workspace {
 public:
  explicit Workspace(at::Device device) : device_(device) {}

  template <class T>
  T* take(std::int64_t count) {
    return static_cast<T*>(take_bytes(count * static_cast<std::int64_t>(sizeof(T))));
  }

  /// A contiguous tensor that does not own its memory.
  at::Tensor take(at::IntArrayRef sizes, at::ScalarType type);

  /// Sees memory of this device as a tensor.
  [[nodiscard]] at::Tensor view(void* data, at::IntArrayRef sizes,
                                at::ScalarType type = at::kFloat) const;

  /// Takes everything back. What had to be allocated piecemeal is replaced by one piece.
  void reset();

  /// Ends a step. A GPU's memory goes back to torch's cache for the activations to use. A CPU's is
  /// kept, since fresh pages would fault again at every step.
  void rest();

  [[nodiscard]] std::int64_t peak_bytes() const { return peak_; }

  /// Takes back, when it ends, what was taken during its life.
  class Scope {
   public:
    explicit Scope(Workspace& workspace) : workspace_(workspace), used_(workspace.used_) {}
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() { workspace_.used_ = used_; }

   private:
    Workspace& workspace_;
    std::int64_t used_;
  };

 private:
  void* take_bytes(std::int64_t bytes);

  at::Device device_;
  at::Tensor block_;
  std::vector<std::pair<std::int64_t, at::Tensor>> overflow_;  ///< Each with its offset.
  std::int64_t used_ = 0;
  std::int64_t peak_ = 0;
};

}  // namespace slimstep::ops
