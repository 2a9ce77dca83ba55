#include "csrc/radius/sparse_mask.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>

#include <cmath>

#include "kernels/partition.h"

namespace slimstep::ops {
namespace {

using kernels::Backend;
using kernels::ceil_div;
using kernels::kChunkLength;
using kernels::SelectJob;

/// The same update, with moments that the kernel can read beside the weights as they lie.
AdamWUpdate in_weights_order(AdamWUpdate update) {
  const at::Tensor& weights = update.weights;
  detail::Moments& moments = update.moments;
  if (moments.scales.defined()) {
    if (weights.is_contiguous()) return update;
    moments = moments.decoded();
  }
  const at::ScalarType type = moments.codec->first;
  for (at::Tensor* moment : {&moments.first, &moments.second}) {
    if (moment->scalar_type() == type && moment->strides() == weights.strides()) continue;
    *moment = at::empty_like(weights, at::dtype(type)).copy_(*moment);
  }
  return update;
}

/// Narrows down the score of the `wanted`-th largest element, a byte at a time, into `job.floor`.
/// Returns how many of the elements with exactly that score are wanted.
std::int64_t find_threshold(SelectJob& job, std::int64_t wanted, const Device& device) {
  std::uint32_t open_bits = 31;
  for (const std::uint32_t shift : {23U, 15U, 7U, 0U}) {
    const at::Tensor bins =
        at::zeros({kernels::kScoreBins}, at::dtype(at::kLong).device(device.id));
    job.shift = shift;
    job.counts = bins.data_ptr<std::int64_t>();
    device.run_one(&Backend::select, job);
    const at::Tensor on_host = bins.cpu();
    const std::int64_t* counts = on_host.data_ptr<std::int64_t>();
    std::uint32_t bin = (1U << (open_bits - shift)) - 1;
    for (; bin > 0 && counts[bin] < wanted; --bin) wanted -= counts[bin];
    job.floor += bin << shift;
    open_bits = shift;
  }
  return wanted;
}

at::Tensor kept_by_chunk(const at::Tensor& bits) {
  constexpr std::int64_t kChunkBytes = kChunkLength / 8;
  const std::int64_t chunks = ceil_div(bits.numel(), kChunkBytes);
  const at::Tensor bytes = at::constant_pad_nd(bits, {0, chunks * kChunkBytes - bits.numel()});
  at::Tensor ones = bytes.bitwise_and(1);
  for (int bit = 1; bit < 8; ++bit) ones.add_(bytes.bitwise_right_shift(bit).bitwise_and_(1));
  return ones.view({chunks, kChunkBytes}).sum(1, /*keepdim=*/false, at::kLong);
}

kernels::Weights rounded_to_nearest(const at::Tensor& tensor, std::int64_t first = 0) {
  return {.data = element(tensor, first), .dtype = dtype_of(tensor), .stochastic = false};
}

/// Runs `make_job(gradient, mask, where its kept elements start)` for each gradient, in one launch.
template <class Job, class MakeJob>
void run_each(const MaskedGradients& bucket, kernels::Kernel<Job> Backend::*kernel,
              MakeJob make_job) {
  const at::Tensor& first = bucket.gradients.at(0);
  std::vector<Job> jobs;
  std::int64_t start = 0;
  for (const at::Tensor& gradient : bucket.gradients) {
    const SparseMask& mask = *bucket.masks.at(jobs.size());
    check_supported(gradient, [] { return std::string("a gradient that Radius sends"); });
    TORCH_CHECK_VALUE(gradient.numel() == mask.count && gradient.device() == mask.bits.device() &&
                          gradient.dtype() == first.dtype() &&
                          gradient.is_non_overlapping_and_dense(),
                      "a parameter has changed its shape or device since Radius was made");
    jobs.push_back(make_job(gradient, mask, start));
    start += mask.kept;
  }
  const c10::DeviceGuard guard(first.device());
  Device::open(first.device()).run<Job>(kernel, jobs);
}

}  // namespace

SparseMask::SparseMask(std::int64_t count, std::int64_t kept, at::Device device)
    : count(count),
      kept(kept),
      bits(at::zeros({ceil_div(count, 8)}, at::dtype(at::kByte).device(device))),
      residual(at::zeros({count - kept}, at::dtype(at::kFloat).device(device))),
      starts_(at::arange(ceil_div(count, kChunkLength) + 1, at::dtype(at::kLong).device(device))
                  .mul_(kChunkLength)
                  .clamp_max_(kept)) {
  bits.slice(0, 0, kept / 8).fill_(0xFF);
  bits.slice(0, kept / 8, kept / 8 + 1).fill_((1 << kept % 8) - 1);
}

void SparseMask::select(const AdamWUpdate& update) const {
  if (kept == count || kept == 0) return;
  for (const at::Tensor& tensor : {update.weights, update.moments.first, update.moments.second}) {
    TORCH_CHECK_VALUE(is_plain(tensor) && tensor.numel() == count &&
                          tensor.device() == bits.device() && tensor.is_non_overlapping_and_dense(),
                      "a parameter or its state has changed shape or device since Radius was made");
  }
  const c10::NoGradGuard no_grad;
  const c10::DeviceGuard guard(bits.device());
  const Device device = Device::open(bits.device());
  const AdamWUpdate ordered = in_weights_order(update);
  auto correction = [&](double beta) {
    return static_cast<float>(1 / (1 - std::pow(beta, ordered.step)));
  };
  SelectJob job{.weights = {ordered.weights.data_ptr(), dtype_of(ordered.weights)},
                .moments = ordered.moments.operand(),
                .count = count,
                .first_correction = correction(ordered.beta1),
                .second_correction = correction(ordered.beta2),
                // At zero, an element that has never had a gradient would score NaN, the highest.
                .eps = static_cast<float>(std::max(ordered.eps, 1e-20)),
                .weight_decay = static_cast<float>(ordered.weight_decay),
                .bits = bits.data_ptr<std::uint8_t>()};
  const std::int64_t ties_wanted = find_threshold(job, kept, device);

  const at::Tensor counts = at::empty({starts_.numel() - 1, 2}, starts_.options());
  job.counts = counts.data_ptr<std::int64_t>();
  job.pass = SelectJob::Pass::Count;
  device.run_one(&Backend::select, job);
  const at::Tensor ties = counts.select(1, 1);
  ties.sub_(ties.cumsum(0).sub_(ties_wanted).clamp_min_(0)).clamp_min_(0);
  job.pass = SelectJob::Pass::Mark;
  device.run_one(&Backend::select, job);
  set_starts(counts.sum(1));
}

void SparseMask::check(const at::Tensor& saved_bits, const at::Tensor& saved_residual) const {
  TORCH_CHECK_VALUE(saved_bits.scalar_type() == at::kByte && saved_bits.sizes() == bits.sizes(),
                    "its mask is for another shape");
  const auto saved_kept = kept_by_chunk(saved_bits).sum().item<std::int64_t>();
  TORCH_CHECK_VALUE(saved_kept == kept, "its mask keeps ", saved_kept, " of ", count,
                    " elements, and this density keeps ", kept);
  TORCH_CHECK_VALUE(count % 8 == 0 || saved_bits[-1].item<int>() >> count % 8 == 0,
                    "its mask is for another shape");
  TORCH_CHECK_VALUE(saved_residual.sizes() == residual.sizes(),
                    "its residual is for another shape");
}

void SparseMask::load(const at::Tensor& saved_bits, const at::Tensor& saved_residual) const {
  check(saved_bits, saved_residual);
  bits.copy_(saved_bits);
  residual.copy_(saved_residual.detach());
  set_starts(kept_by_chunk(bits));
}

void SparseMask::set_starts(const at::Tensor& kept_by_chunk) const {
  starts_.slice(0, 1).copy_(kept_by_chunk.cumsum(0));
}

kernels::BitMask SparseMask::view() const {
  return {bits.data_ptr<std::uint8_t>(), starts_.data_ptr<std::int64_t>(), count};
}

at::Tensor MaskedGradients::packed_buffer() const {
  std::int64_t length = 0;
  for (const SparseMask* mask : masks) length += mask->kept;
  return at::empty({length}, gradients.at(0).options());
}

void MaskedGradients::pack(const at::Tensor& packed, double scale) const {
  run_each(*this, &Backend::pack,
           [&](const at::Tensor& gradient, const SparseMask& mask, std::int64_t start) {
             TORCH_INTERNAL_ASSERT(start + mask.kept <= packed.numel());
             return kernels::PackJob{.gradient = {gradient.data_ptr(), dtype_of(gradient)},
                                     .mask = mask.view(),
                                     .packed = rounded_to_nearest(packed, start),
                                     .residual = mask.residual.data_ptr<float>(),
                                     .scale = static_cast<float>(scale)};
           });
}

void MaskedGradients::unpack(const at::Tensor& packed) const {
  run_each(*this, &Backend::unpack,
           [&](const at::Tensor& gradient, const SparseMask& mask, std::int64_t start) {
             TORCH_INTERNAL_ASSERT(start + mask.kept <= packed.numel());
             return kernels::UnpackJob{.gradient = rounded_to_nearest(gradient),
                                       .mask = mask.view(),
                                       .packed = {element(packed, start), dtype_of(packed)}};
           });
}

void MaskedGradients::release_residuals() const {
  run_each(*this, &Backend::unpack,
           [](const at::Tensor& gradient, const SparseMask& mask, std::int64_t /*start*/) {
             if (mask.kept == mask.count) return kernels::UnpackJob{};
             return kernels::UnpackJob{.gradient = rounded_to_nearest(gradient),
                                       .mask = mask.view(),
                                       .packed = {},
                                       .residual = mask.residual.data_ptr<float>()};
           });
}

}  // namespace slimstep::ops
