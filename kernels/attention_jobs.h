// What the kernels for temporal graphs are asked to do.
#pragma once

#include <cstdint>

namespace slimstep::kernels {

/// cos(age·frequency) for each frequency. Both are fp64, since fp32 cannot tell one second from the
/// next in a year.
struct TimeCodeJob {
  const double* ages = nullptr;
  std::int64_t count = 0;
  const double* frequencies = nullptr;
  std::int64_t length = 0;
  float* codes = nullptr;  ///< count × length
};

/// Group g is `members[starts[g]]` up to `members[starts[g + 1]]`.
struct Groups {
  const std::int64_t* starts = nullptr;
  const std::int64_t* members = nullptr;
};

/// Each root's attention over its neighbours. A neighbour is the vector [its node's state, its
/// event's features, the time code of its age], which is never stored.
struct AttentionJob {
  enum class Pass : std::uint8_t {
    Forward,   ///< Writes `scores`, `weights` and `sums`.
    Backward,  ///< Reads `scores`, `weights` and `of_sums`, and writes the other gradients.
  };
  Pass pass = Pass::Forward;
  std::int64_t heads = 0, roots = 0, slots = 0;
  std::int64_t root_nodes = 0, nodes = 0;
  std::int64_t width = 0, feature_count = 0, code_length = 0;
  std::int64_t length = 0;  ///< Of a neighbour's vector: the sum of those three.

  const std::int64_t* root_places = nullptr;  ///< Each root's row of `queries`.
  /// Roots × slots. A root's neighbours come first, and -1 fills its other slots.
  const std::int64_t* neighbours = nullptr;
  const std::int64_t* events = nullptr;
  const double* ages = nullptr;
  const double* frequencies = nullptr;
  const float* queries = nullptr;   ///< Heads × root nodes × length.
  const float* states = nullptr;    ///< Nodes × width.
  const float* features = nullptr;  ///< Events × feature count.

  /// These four are roots × heads × slots. Their empty slots are neither read nor written.
  const float* keep = nullptr;  ///< Dropout's factors, or null.
  float* scores = nullptr;
  float* weights = nullptr;  ///< Before dropout.
  float* of_dots = nullptr;

  float* sums = nullptr;  ///< Heads × roots × length.
  const float* of_sums = nullptr;
  float* of_queries = nullptr;
  float* of_states = nullptr;
  /// The order in which a node's gradient is summed: its roots, and the slots that it fills.
  Groups roots_by_node{}, slots_by_node{};
};

}  // namespace slimstep::kernels
