#include "csrc/formats/blocks.h"

#include <ATen/ops/zeros.h>
#include <c10/util/accumulate.h>

#include <numeric>

#include "kernels/partition.h"

namespace slimstep::detail {
namespace {

constexpr std::int64_t kScaleBytes = sizeof(kernels::MomentScales);
constexpr std::int64_t kManyRows = 1 << 17;
constexpr std::int64_t kCutDigits = 1'000'000;

std::int64_t columns(at::IntArrayRef sizes) { return c10::multiply_integers(sizes.slice(1)); }

kernels::Runs runs_in(std::int64_t rows, std::int64_t cols, bool by_row) {
  return kernels::Runs::of(kernels::Shard::whole(rows, cols), by_row);
}

}  // namespace

std::int64_t Blocks::cuts_number() const {
  std::int64_t number = 0;
  for (const Cut& cut : cuts) {
    if (cut.parts == 1) continue;
    TORCH_CHECK_VALUE(
        cut.dim < 10 && 10 * cut.parts < kCutDigits && number < kCutDigits * kCutDigits,
        "8-bit state can be cut along at most 3 mesh axes, each of under 100,000 ranks");
    number = number * kCutDigits + 10 * cut.parts + cut.dim;
  }
  return number;
}

Blocks Blocks::with_cuts(std::int64_t number) const {
  Blocks result{sizes, {}, by_row, has_cut_columns};
  for (double shards = 1; number > 0; number /= kCutDigits) {
    const Cut cut{number % 10, number % kCutDigits / 10};
    shards *= static_cast<double>(cut.parts);
    TORCH_CHECK_VALUE(cut.dim < std::ssize(sizes) && shards >= 1 && shards < 1e7,
                      "the state's 'block_cuts' is damaged");
    result.cuts.insert(result.cuts.begin(), cut);
  }
  return result;
}

at::DimVector Blocks::scale_sizes() const {
  const at::DimVector own = shard().sizes;
  const kernels::Runs runs = runs_in(own[0], columns(own), by_row);
  return by_row ? at::DimVector{runs.rows, runs.per_row, 3} : at::DimVector{runs.count(), 3};
}

at::DimVector Blocks::table_sizes() const {
  const std::int64_t cols = columns(sizes);
  // Twice a row's share of the scales leaves room for any shard of half a block.
  std::int64_t width = kernels::ceil_div(2 * kScaleBytes * cols, kernels::kRunLength);
  // Among so many rows, shards are long. Among fewer, a shard may be one row, with a block of its
  // own.
  if (sizes[0] < kManyRows || by_row) {
    width = has_cut_columns ? std::max(width, kScaleBytes)
                            : kScaleBytes * kernels::ceil_div(cols, kernels::kRunLength);
  }
  // Columns must divide evenly, or the last part is short. No width is 3, as that of bare scales
  // is.
  const std::int64_t unit = !has_cut_columns      ? std::min<std::int64_t>(width, 2)
                            : cols > 64 || by_row ? 48
                                                  : 8;
  return {sizes[0], width == 0 ? 0 : unit * kernels::ceil_div(width, unit)};
}

Block Blocks::table_part() const {
  Cuts of_table = cuts;
  for (Cut& cut : of_table) cut.dim = std::min<std::int64_t>(cut.dim, 1);
  return block_of(table_sizes(), of_table);
}

bool Blocks::fits_table() const {
  return 4 * c10::multiply_integers(scale_sizes()) <= c10::multiply_integers(table_part().sizes);
}

at::Tensor Blocks::scales_in(const at::Tensor& table) const {
  TORCH_CHECK_VALUE(fits_table(), "the state's 'block_cuts' is damaged");
  at::Tensor scales = table.new_empty(scale_sizes(), at::kFloat);
  if (scales.numel() == 0) return scales;
  const at::Tensor bytes = scales.view(-1).view(at::kByte);
  bytes.copy_(
      block_of(table.sizes(), {}).part(table, table_part()).flatten().slice(0, 0, bytes.numel()));
  return scales;
}

std::vector<Blocks> Blocks::all_shards() const {
  std::vector<Blocks> all{*this};
  for (std::size_t index = 0; index < cuts.size(); ++index) {
    for (Blocks shard : std::exchange(all, {})) {
      Cut& cut = shard.cuts[index];
      for (cut.coordinate = 0; cut.coordinate < cut.parts; ++cut.coordinate) all.push_back(shard);
    }
  }
  return all;
}

std::int64_t whole_block_rows(const Block& shard, bool by_row) {
  return by_row ? 1 : kernels::kRunLength / std::gcd(columns(shard.sizes), kernels::kRunLength);
}

Moments decoded_across(const std::vector<std::pair<Block, at::Tensor>>& shards,
                       const Moments& codes, const Block& held, const Block& wanted,
                       at::Device device) {
  auto zeros = [&](const Block& block, const Codec& codec) {
    Moments result{&codec, at::zeros(block.sizes, at::dtype(codec.first).device(device)), {}};
    if (codes.second.defined()) result.second = result.first.new_zeros(block.sizes, codec.second);
    return result;
  };
  Moments result = zeros(wanted, *codec_with(32));
  for (const auto& [shard, scales] : shards) {
    const Block common = shard.overlap(wanted);
    if (c10::multiply_integers(common.sizes) == 0) continue;
    auto copy = [&](const Moments& to, const Block& in_to, const Moments& from,
                    const Block& in_from) {
      in_to.part(to.first, common).copy_(in_from.part(from.first, common));
      if (to.second.defined())
        in_to.part(to.second, common).copy_(in_from.part(from.second, common));
    };
    // The kernel takes whole rows of the shard, from the start of a block. Zeros fill the rest.
    const std::int64_t unit = whole_block_rows(shard, codes.by_row);
    const std::int64_t skipped = (common.offsets[0] - shard.offsets[0]) / unit * unit;
    Block band = shard;
    band.offsets[0] += skipped;
    band.sizes[0] = common.offsets[0] + common.sizes[0] - band.offsets[0];
    Moments padded = zeros(band, *codes.codec);
    padded.by_row = codes.by_row;
    padded.scales =
        scales.view({-1, 3}).slice(0, runs_in(skipped, columns(shard.sizes), codes.by_row).count());
    copy(padded, band, codes, held);
    copy(result, wanted, padded.decoded(), band);
  }
  return result;
}

}  // namespace slimstep::detail
