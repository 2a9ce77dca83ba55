#include "csrc/formats/moments.h"

#include <ATen/ops/aminmax.h>
#include <c10/core/InferenceMode.h>
#include <c10/util/accumulate.h>

#include "csrc/formats/blocks.h"

namespace slimstep::detail {
namespace {

/// One pass updates the moments and the weights, so their runs must be the same.
bool must_start_at_rows(const Param& param) {
  return param.format->has_runs() && !param.layout.projected() &&
         param.layout.shard.cols % kernels::kRunLength != 0;
}

const Codec& codec_of(const Param& param) {
  const CommonFields& common = param.options->common;
  const kernels::Shard moments = param.layout.moments_shard();
  const Codec* asked = codec_with(common.state_bits.value_or(natural_bits(param)));
  const bool is_small = param.layout.global_matrices * moments.global_rows * moments.global_cols <
                        common.min_8bit_size;
  if (asked == nullptr || (asked->has_scales() && is_small)) return *codec_with(32);
  // A stack's blocks start at its matrices, and cannot start at their rows too.
  const bool lacks_blocks = param.layout.is_stack && must_start_at_rows(param);
  return asked->has_scales() && lacks_blocks ? *codec_with(16) : *asked;
}

at::DimVector moment_sizes(const Param& param) {
  const kernels::Shard shard = param.layout.moments_shard();
  return param.layout.projected() ? param.layout.stacked({shard.rows, shard.cols})
                                  : at::DimVector(param.weights.sizes());
}

/// Projected moments are cut as their channels are.
at::DimVector moment_dims(const Param& param) {
  const Layout& layout = param.layout;
  if (layout.placement == nullptr) return {};
  if (!layout.projected()) return leading_dims(param.weights.dim());
  at::DimVector dims = layout.matrix_dims();
  if (layout.two_sided) return dims;
  if (layout.side == kernels::Side::Left) dims.push_back(-1);
  dims.push_back(layout.is_stack ? 1 : 0);
  return dims;
}

Blocks blocks_of(const Param& param) {
  const Layout& layout = param.layout;
  Blocks blocks{moment_sizes(param),
                {},
                layout.is_stack || has_runs_by_row(param),
                layout.is_stack || (!layout.projected() && param.weights.dim() > 1)};
  if (layout.placement != nullptr) {
    blocks.cuts = layout.placement->cuts(moment_dims(param));
    blocks.sizes = layout.placement->sizes;
    if (layout.projected()) {
      blocks.sizes = layout.stacked({layout.moments_shard().global_rows, layout.rank});
      if (layout.is_stack) blocks.sizes[0] = layout.global_matrices;
    }
  }
  if (blocks.sizes.empty()) blocks.sizes = {1};
  return blocks;
}

/// Scales are a checkpoint's table, or else lie as the kernels take them: in threes of floats.
/// A wrapper may have cast either.
bool is_table(const at::Tensor& scales) {
  return !scales.defined() || !scales.is_floating_point() || scales.dim() < 2 ||
         scales.size(-1) != 3;
}

Blocks saved_blocks(const Param& param, const State& saved) {
  Blocks own = blocks_of(param);
  own.by_row = Moments::in(saved).by_row;
  const std::int64_t number = saved.number("block_cuts");
  if (number == own.cuts_number()) return own;
  TORCH_CHECK_VALUE(number <= 0 || is_table(saved.tensor(kMomentScales)), "the state of ",
                    param.describe(), " is that of another shard; load a state_dict()");
  return own.with_cuts(number);
}

/// torch.distributed.checkpoint casts what it loads to the type that it is offered: codes to
/// floats, which lose their scales, or floats to codes. Codes of version 1 show by their largest
/// ones.
void refuse_cast_moments(const Param& param, const State& saved, const Codec& codec) {
  const at::Tensor& first = saved.tensor(kFirstMoment);
  bool is_cast = saved.version != kAbsent && saved.version != codec.version;
  if (codec.has_scales()) {
    is_cast = is_cast && saved.number("codec") != kAbsent;
  } else if (!is_cast && first.numel() > 0) {
    const auto [least, most] = at::aminmax(first);
    is_cast = least.neg().maximum(most).item<double>() == 127 && !first.frac().any().item<bool>();
  }
  TORCH_CHECK_VALUE(
      !is_cast, "the state of ", param.describe(), " holds ",
      codec.has_scales() ? "floats cast to 8-bit codes" : "8-bit codes without their scales",
      ". With torch.distributed.checkpoint, load into an optimizer that has the saved "
      "state_bits and min_8bit_size (for slimstep 0.1.0, state_bits=32), and give its "
      "state_dict() to this one");
}

/// In bands of rows, so that moments are never all in fp32.
void recode(const Param& param, const State& saved, Moments from, Moments to) {
  Block own = blocks_of(param).shard();
  std::vector<std::pair<Block, at::Tensor>> shards;
  if (from.codec->has_scales()) {
    const Blocks blocks = saved_blocks(param, saved);
    for (const Blocks& each : is_table(from.scales) ? blocks.all_shards() : std::vector{blocks}) {
      if (c10::multiply_integers(each.shard().overlap(own).sizes) == 0) continue;
      const at::Tensor scales = is_table(from.scales) ? each.scales_in(from.scales) : from.scales;
      shards.emplace_back(each.shard(), scales.to(param.device(), at::kFloat).contiguous());
    }
  }
  // Where all have the same columns, a band may end at any block, and so be shorter.
  const bool is_flat =
      !from.by_row && !to.by_row &&
      std::all_of(shards.begin(), shards.end(), [&](const auto& shard) {
        return std::equal(own.sizes.begin() + 1, own.sizes.end(), shard.first.sizes.begin() + 1) &&
               std::equal(own.offsets.begin() + 1, own.offsets.end(),
                          shard.first.offsets.begin() + 1);
      });
  if (is_flat) {
    auto flatten = [cols = to.first.numel() / own.sizes[0]](Block& it) {
      it = {{it.offsets[0] * cols}, {it.sizes[0] * cols}};
    };
    for (auto& shard : shards) flatten(shard.first);
    flatten(own);
  }
  for (at::Tensor* it : {&from.first, &from.second, &to.first, &to.second}) {
    if (it->defined()) *it = it->detach().reshape(own.sizes);
  }
  const std::int64_t rows = own.sizes[0];
  const std::int64_t elements = std::clamp<std::int64_t>(to.first.numel() / 64, 1 << 11, 1 << 22);
  const std::int64_t unit = whole_block_rows(own, to.by_row);
  const std::int64_t length = unit * kernels::ceil_div(elements, unit * (to.first.numel() / rows));
  for (std::int64_t row = 0; row < rows; row += length) {
    Block band = own;
    band.offsets[0] += row;
    band.sizes[0] = std::min(length, rows - row);
    auto floats = [&](const at::Tensor& all) {
      return all.defined() ? own.part(all, band).to(param.device(), at::kFloat).contiguous() : all;
    };
    to.write(from.codec->has_scales()
                 ? decoded_across(shards, from, own, band, param.device())
                 : Moments{codec_with(32), floats(from.first), floats(from.second)},
             row);
  }
}

void load_moments(const Param& param, const State& saved, State& state) {
  Moments from = Moments::in(saved);
  refuse_cast_moments(param, saved, *from.codec);
  const Blocks blocks = blocks_of(param);
  const bool is_same = from.codec == &codec_of(param) &&
                       (!from.codec->has_scales() ||
                        (from.by_row == blocks.by_row &&
                         saved_blocks(param, saved).cuts_number() == blocks.cuts_number()));
  if (is_same) {
    if (!from.codec->has_scales() || !is_table(from.scales)) return;
    // The optimizer's own stay, where a state dict that it gave shares them.
    const at::Tensor scales = blocks.scales_in(from.scales).to(param.device());
    const at::Tensor& own = param.state->tensor(kMomentScales);
    const bool is_own = own.defined() && own.options().type_equal(scales.options()) &&
                        own.device() == scales.device() && own.equal(scales);
    state.tensors.at(kMomentScales) = is_own && is_tight_or_shared(own) ? own : scales;
    return;
  }
  for (const Slot& slot : slots_of(param).tensors) {
    if (slot.name != kFirstMoment && slot.name != kSecondMoment && slot.name != kMomentScales)
      continue;
    state.tensors.at(slot.name) = slot.make(param.device());
  }
  const Moments to = Moments::in(state);
  if (!to.second.defined()) from.second.reset();
  if (to.first.numel() > 0) recode(param, saved, from, to);
}

/// The scales move into the table, so that a state dict which outlives a step stays in one piece.
void store_moments(const Param& param, State& stored) {
  const Moments moments = Moments::in(stored);
  if (!moments.codec->has_scales() || is_table(moments.scales)) return;
  if (moments.first.sizes() != at::IntArrayRef(moment_sizes(param))) return;  // An option is wrong.
  const at::DimVector sizes = saved_blocks(param, stored).table_part().sizes;
  const std::int64_t bytes = c10::multiply_integers(sizes);
  at::Tensor& scales = param.state->tensors.at(kMomentScales);
  at::Tensor table = scales.new_empty({0}, at::kByte);
  if (scales.scalar_type() != at::kFloat || scales.storage_offset() != 0 ||
      scales.storage().nbytes() != static_cast<std::size_t>(bytes)) {
    const c10::InferenceMode later_steps_write_it(false);
    const c10::Storage room = scales.new_zeros({bytes}, at::kByte).storage();
    scales = scales.new_empty({0}, at::kFloat).set_(room, 0, scales.sizes()).copy_(scales);
    param.state->has_new_tensors = true;
  }
  stored.tensors.at(kMomentScales) = table.set_(scales.storage(), 0, sizes);
  stored.version = moments.codec->version;
  stored.numbers.at("codec") = moments.codec->id;
  stored.numbers.at("block_cuts") = saved_blocks(param, *param.state).cuts_number();
  stored.numbers.at("blocks_by_row") = moments.by_row ? 1 : 0;
}

void check_table(const Param& param) {
  if (!codec_of(param).has_scales()) return;
  for (const Blocks& shard : blocks_of(param).all_shards()) {
    TORCH_CHECK_VALUE(shard.fits_table(), param.describe(), " has shards as small as ",
                      at::IntArrayRef(shard.shard().sizes),
                      ", whose 8-bit state could not be saved. Give its group state_bits=16, or "
                      "raise min_8bit_size above its size");
  }
}

constexpr Conversion kMomentConversion{load_moments, store_moments, check_table};

}  // namespace

std::int64_t natural_bits(const Param& param) {
  return param.weights.scalar_type() == at::kFloat ? 32 : 16;
}

bool has_runs_by_row(const Param& param) {
  return must_start_at_rows(param) && codec_of(param).has_scales();
}

void list_moment_options(Options& options, OptionList& list) {
  const Allowed bits{"None, 32, 16 or 8",
                     [](double x) { return x <= 32 && codec_with(std::llround(x)) != nullptr; }};
  list.append({{"state_bits", &options.common.state_bits, bits, /*survives_loading=*/true},
               {"min_8bit_size",
                &options.common.min_8bit_size,
                {"an integer, at least 0", is_size},
                /*survives_loading=*/true}});
}

void list_moment_slots(const Param& param, Slots& slots, bool has_second) {
  const State* saved = slots.as_in;
  const Codec& codec = saved != nullptr ? *Moments::in(*saved).codec : codec_of(param);
  const Slot first{kFirstMoment, moment_sizes(param), codec.first, moment_dims(param)};
  slots.tensors.push_back(first);
  if (has_second) slots.tensors.push_back({kSecondMoment, first.sizes, codec.second, first.dims});
  slots.conversions.push_back(&kMomentConversion);
  slots.version = std::max(slots.version, codec.version);
  if (!codec.has_scales()) return;

  const Blocks blocks = saved != nullptr ? saved_blocks(param, *saved) : blocks_of(param);
  slots.numbers.append({{"codec", NumberSlot::Format, codec.id},
                        {"block_cuts", NumberSlot::Format, blocks.cuts_number()},
                        {"blocks_by_row", NumberSlot::Format, blocks.by_row ? 1 : 0}});
  if (saved == nullptr || !is_table(saved->tensor(kMomentScales))) {
    return slots.tensors.push_back({kMomentScales, blocks.scale_sizes(), at::kFloat});
  }
  at::DimVector dims = first.dims;
  for (std::int64_t& dim : dims) dim = std::min<std::int64_t>(dim, 1);
  slots.tensors.push_back({kMomentScales, blocks.table_sizes(), at::kByte, dims});
}

kernels::Moments moments_of(const Matrix& matrix) {
  kernels::Moments moments = Moments::operand_in(*matrix.param.state, matrix.index);
  moments.noise_seed = matrix.noise_seed(Matrix::Noise::Moments);
  return moments;
}

}  // namespace slimstep::detail
