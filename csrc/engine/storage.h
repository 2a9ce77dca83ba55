// What a parameter's state consists of; and making, checking, converting and storing it.
#pragma once

#include "csrc/engine/param.h"

namespace slimstep::detail {

/// A tensor that the state must have.
struct Slot {
  std::string_view name;
  at::DimVector sizes;
  at::ScalarType type;
  at::DimVector dims = {};  ///< How it is cut with a sharded parameter: see `Placement::cuts`.
  double initial = 0;

  [[nodiscard]] at::Tensor make(at::Device device) const;
};

/// A number that the state must have.
struct NumberSlot {
  /// A counter starts at `value`. Where another kind differs from it, an option or a shape is an
  /// error, and a format is converted.
  enum Kind : std::uint8_t { Counter, Option, Shape, Format };
  std::string_view name;
  Kind kind = Counter;
  std::int64_t value = 0;
};

/// For slots that have more than one format. The engine copies all others as they are.
struct Conversion {
  /// Gives `state` those tensors that differ from `saved`'s in more than their type and device.
  void (*load)(const Param& param, const State& saved, State& state);
  /// Changes a copy of the parameter's state into what a checkpoint holds.
  void (*store)(const Param& param, State& stored) = nullptr;
  void (*check)(const Param& param) = nullptr;  ///< See `check_storable`.
};

struct Slots {
  /// If set, the slots are in the formats that this state has, and not those that the options ask.
  const State* as_in = nullptr;

  c10::SmallVector<Slot, 8> tensors;
  c10::SmallVector<NumberSlot, 12> numbers;
  c10::SmallVector<const Conversion*, 2> conversions;
  std::int64_t version = 1;  ///< The oldest format that can hold them.
};

Slots slots_of(const Param& param, const State* as_in = nullptr);

/// Throws a ValueError if the parameter could be stepped, but its state not saved.
void check_storable(const Param& param);

State make_state(const Param& param);

/// Throws a ValueError if `state` cannot be this parameter's. Otherwise returns whether the kernels
/// can use it as it lies.
bool check_state(const Param& param, const State& state);

/// A checked copy of `saved` on the parameter's device, in the formats that its options ask for.
/// Tensors that are the parameter's own already, as after `dcp.load`, are not copied.
State converted_state(const Param& param, const State& saved);

/// A tensor may share the larger memory of its stored form, but only while someone holds that.
bool is_tight_or_shared(const at::Tensor& tensor);

/// The parameter's state as a checkpoint holds it. It shares the tensors' memory.
State stored_state(const Param& param);

/// A tensor of a sharded parameter's state, and how the ranks divide it.
struct StateCut {
  std::string name;
  at::DimVector sizes;  ///< Of the whole.
  Cuts cuts;
};

std::vector<StateCut> cuts_of(const Param& param, const State* as_in);

}  // namespace slimstep::detail
