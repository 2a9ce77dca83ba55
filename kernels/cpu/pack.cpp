// Packing by a mask, and unpacking. Bytes per fp32 element at density 0.4: 10.5 and 5.7.
//
// Each chunk passes through buffers, where whole vectors may be stored past the last element.
#include "kernels/cpu/common/tasks.h"
#include "kernels/cpu/common/weights.h"
#include "kernels/math/mask.h"

namespace slimstep::kernels::SLIMSTEP_TARGET {
namespace {

constexpr std::uint32_t kAllLanes = (1U << kLanes) - 1;
constexpr int kBufferLength = kChunkLength + kLanes;

SLIMSTEP_INLINE std::uint32_t bits_at(const BitMask& mask, std::uint64_t i, int lanes) {
  std::uint32_t bits = mask.bits[i / 8];
  if (lanes > 8) bits |= static_cast<std::uint32_t>(mask.bits[i / 8 + 1]) << 8;
  return kLanes < 8 ? bits >> i % 8 & kAllLanes : bits;
}

template <class Gradient>
void pack_chunk(const PackJob job, const Gradient* gradient, const Chunk chunk) {
  alignas(64) float kept[kBufferLength];
  alignas(64) float left_out[kBufferLength];
  const Gradient* packed = static_cast<const Gradient*>(job.packed.data) + chunk.packed_start;
  float* residual = job.residual + chunk.residual_start;
  std::int64_t kept_count = 0;
  std::int64_t left_count = 0;
  for_each_vector(chunk.dense.begin, chunk.dense.end,
                  [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
                    const Floats g = stream(gradient + i, lanes);
                    const std::uint32_t bits = bits_at(job.mask, i, lanes);
                    store(kept + kept_count, compressed(g, bits), kLanes);
                    store(left_out + left_count, compressed(g, bits ^ kAllLanes), kLanes);
                    // So that the two loops below find their memory in cache.
                    prefetch(packed + kept_count, kBytesAhead);
                    prefetch(residual + left_count, kBytesAhead);
                    kept_count += __builtin_popcount(bits);
                    left_count += kLanes - __builtin_popcount(bits);
                  });
  visit_floats(job.packed, [&](auto out) {
    out.replace({0, chunk.packed_start, chunk.packed_start + chunk.kept},
                [&](std::int64_t i, auto lanes, Floats /*old*/) SLIMSTEP_LAMBDA {
                  return job.scale * load(kept + (i - chunk.packed_start), lanes);
                });
  });
  for_each_vector(0, chunk.left_out, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
    store(residual + i, with_left_out(load(residual + i, lanes), load(left_out + i, lanes)), lanes);
  });
}

template <bool kAddsResidual, class Source>
void unpack_chunk(const UnpackJob job, const Source* source, int count, const Chunk chunk) {
  alignas(64) float values[kBufferLength];
  store(values + count, Floats{}, kLanes);
  for_each_vector(0, count, [&](std::int64_t i, auto lanes) SLIMSTEP_LAMBDA {
    store(values + i, load(source + i, lanes), lanes);
  });
  visit_floats(job.gradient, [&](auto gradient) {
    std::int64_t used = 0;
    gradient.replace({0, chunk.dense.begin, chunk.dense.end},
                     [&](std::int64_t i, auto lanes, Floats g) SLIMSTEP_LAMBDA {
                       std::uint32_t bits = bits_at(job.mask, i, lanes);
                       if (kAddsResidual) bits ^= kAllLanes;
                       const Floats x = expanded(load(values + used, kLanes), bits);
                       prefetch(source + count + used, 0);
                       used += __builtin_popcount(bits);
                       return kAddsResidual ? g + x : x;
                     });
  });
}

}  // namespace

void pack(std::span<const PackJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue, [](const PackJob& job) { return ceil_div(job.mask.count, kChunkLength); },
      [](const PackJob& job, std::int64_t index) {
        visit(job.gradient,
              [&](const auto* gradient) { pack_chunk(job, gradient, Chunk(job.mask, index)); });
      });
}

void unpack(std::span<const UnpackJob> jobs, const Queue& queue) {
  for_each_task(
      jobs, queue, [](const UnpackJob& job) { return ceil_div(job.mask.count, kChunkLength); },
      [](const UnpackJob& job, std::int64_t index) {
        const Chunk chunk(job.mask, index);
        if (job.residual == nullptr) {
          return visit(job.packed, [&](const auto* packed) {
            unpack_chunk<false>(job, packed + chunk.packed_start, chunk.kept, chunk);
          });
        }
        unpack_chunk<true>(job, job.residual + chunk.residual_start, chunk.left_out, chunk);
      });
}

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
