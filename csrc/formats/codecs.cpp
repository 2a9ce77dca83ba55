#include "csrc/formats/codecs.h"

#include <c10/util/accumulate.h>

#include "csrc/ops/device.h"
#include "kernels/partition.h"

namespace slimstep::detail {
namespace {

using kernels::StateFormat;

constexpr std::array kCodecs{
    Codec{kAbsent, 32, StateFormat::F32, at::kFloat, at::kFloat},
    Codec{kAbsent, 16, StateFormat::BF16, at::kBFloat16, at::kBFloat16},
    // Rare tokens' rows are far smaller than their neighbours', which suits shared scales badly.
    Codec{1, 8, StateFormat::Int8, at::kChar, at::kByte, /*version=*/2, /*bits_for_tables=*/16},
};

const Codec& stored_codec(const State& state) {
  std::int64_t id = state.number("codec");
  if (id == kAbsent && state.tensor(kMomentScales).defined()) id = 1;  // Version 1 had no other.
  const at::Tensor& first = state.tensor(kFirstMoment);
  for (const Codec& codec : kCodecs) {
    if (codec.id != id) continue;
    if (codec.has_scales() || (first.defined() && first.scalar_type() == codec.first)) return codec;
  }
  TORCH_CHECK_VALUE(id == kAbsent, "the state is in codec ", id, ", which this slimstep lacks");
  return kCodecs.front();
}

kernels::Moments operand_of(const Codec& codec, const at::Tensor& first, const at::Tensor& second,
                            const at::Tensor& scales, bool by_row, std::int64_t row) {
  const std::int64_t cols = row == 0 ? 0 : c10::multiply_integers(first.sizes().slice(1));
  kernels::Moments moments{.first = ops::element(first, row * cols), .format = codec.format};
  if (second.defined()) moments.second = ops::element(second, row * cols);
  if (codec.has_scales()) {
    const kernels::Runs before = kernels::Runs::of(kernels::Shard::whole(row, cols), by_row);
    moments.scales = ops::element<kernels::MomentScales>(scales, 3 * before.count());
  }
  return moments;
}

}  // namespace

const Codec* codec_with(std::int64_t bits) {
  const auto* found = std::find_if(kCodecs.begin(), kCodecs.end(),
                                   [&](const Codec& codec) { return codec.bits == bits; });
  return found == kCodecs.end() ? nullptr : found;
}

Moments Moments::in(const State& state) {
  const at::Tensor& scales = state.tensor(kMomentScales);
  return {&stored_codec(state), state.tensor(kFirstMoment), state.tensor(kSecondMoment), scales,
          state.number("blocks_by_row") == 1 || (scales.defined() && scales.dim() == 3)};
}

kernels::Moments Moments::operand(std::int64_t row) const {
  return operand_of(*codec, first, second, scales, by_row, row);
}

kernels::Moments Moments::operand_in(const State& state, std::int64_t matrix) {
  return operand_of(stored_codec(state), state.tensor(kFirstMoment), state.tensor(kSecondMoment),
                    state.tensor(kMomentScales), /*by_row=*/true, matrix);
}

void Moments::write(const Moments& from, std::int64_t row) const {
  kernels::RecodeJob job{.from = from.operand(),
                         .to = operand(row),
                         .count = from.first.numel(),
                         .rows = by_row || from.by_row ? from.first.size(0) : 1};
  job.to.stochastic = false;
  ops::Device::open(first.device()).run_one(&kernels::Backend::recode, job);
}

Moments Moments::decoded() const {
  auto room = [](const at::Tensor& like) {
    return like.defined() ? like.new_empty(like.sizes(), at::kFloat) : like;
  };
  Moments floats{&kCodecs.front(), room(first), room(second)};
  floats.write(*this);
  return floats;
}

}  // namespace slimstep::detail
