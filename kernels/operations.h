// The kernels that each target (an instruction set, CUDA or its emulation) defines.
#pragma once

#include "kernels/backend.h"

// Each target compiles the same inline functions differently, so each has its own namespace.
namespace slimstep::kernels::SLIMSTEP_TARGET {

void generate(std::span<const GenerateJob> jobs, const Queue& queue);
void reduce(std::span<const ReduceJob> jobs, const Queue& queue);
void sketch(std::span<const ReduceJob> jobs, const Queue& queue);
void moments(std::span<const MomentsJob> jobs, const Queue& queue);
void scales(std::span<const ScalesJob> jobs, const Queue& queue);
void update(std::span<const UpdateJob> jobs, const Queue& queue);
void adamw(std::span<const AdamWJob> jobs, const Queue& queue);
void adafactor(std::span<const AdafactorJob> jobs, const Queue& queue);
void slim(std::span<const SlimJob> jobs, const Queue& queue);
void clip(std::span<const ClipJob> jobs, const Queue& queue);
void decode(std::span<const DecodeJob> jobs, const Queue& queue);
void dequantize(std::span<const DequantizeJob> jobs, const Queue& queue);
void recode(std::span<const RecodeJob> jobs, const Queue& queue);
void conjugate(std::span<const ConjugateJob> jobs, const Queue& queue);
void select(std::span<const SelectJob> jobs, const Queue& queue);
void pack(std::span<const PackJob> jobs, const Queue& queue);
void unpack(std::span<const UnpackJob> jobs, const Queue& queue);
void time_code(std::span<const TimeCodeJob> jobs, const Queue& queue);
void attention(std::span<const AttentionJob> jobs, const Queue& queue);

/// The last stage of a left reduction: adds each column's partial sums.
void fold_partials(std::span<const ReduceJob> jobs, const Queue& queue);

constexpr Backend make_backend(const char* name, std::int64_t bucket_elements, bool has_launches) {
#define SLIMSTEP_ENTRY(kernel) , .kernel = (kernel)
  return {.name = name,
          .bucket_elements = bucket_elements,
          .has_launches = has_launches SLIMSTEP_FOR_EACH_KERNEL(SLIMSTEP_ENTRY)};
#undef SLIMSTEP_ENTRY
}

extern const Backend kBackend;

}  // namespace slimstep::kernels::SLIMSTEP_TARGET
