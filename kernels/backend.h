// The table of kernels for one kind of device. Each takes many jobs, which must not overlap.
#pragma once

#include <span>
#include <vector>

#include "kernels/attention_jobs.h"
#include "kernels/jobs.h"
#include "kernels/mask_jobs.h"
#include "kernels/slim_job.h"

namespace slimstep::kernels {

/// Calls `body(context, begin, end)` on parts of [0, count), perhaps on several threads.
using ParallelFor = void (*)(std::int64_t count, void (*body)(void*, std::int64_t, std::int64_t),
                             void* context);

/// Where kernels run: a stream on a GPU, the caller's threads on a CPU.
struct Queue {
  void* stream = nullptr;
  ParallelFor parallel_for = nullptr;  ///< Null runs on the calling thread.
};

/// Matrices that one launch serves on a GPU.
inline constexpr int kTableCapacity = 64;

template <class Job>
using Kernel = void (*)(std::span<const Job>, const Queue&);

struct Backend {
  const char* name;
  /// A bucket closes at this many gradient elements.
  std::int64_t bucket_elements;
  /// Whether a kernel's launch costs the host more than a little memory does.
  bool has_launches;
  Kernel<GenerateJob> generate;
  Kernel<ReduceJob> reduce;  ///< Norms alone, or rank 1.
  Kernel<ReduceJob> sketch;  ///< Rank 2 and up.
  Kernel<MomentsJob> moments;
  Kernel<ScalesJob> scales;
  Kernel<UpdateJob> update;
  Kernel<AdamWJob> adamw;
  Kernel<AdafactorJob> adafactor;
  Kernel<SlimJob> slim;
  Kernel<ClipJob> clip;
  Kernel<RecodeJob> recode;
  Kernel<DecodeJob> decode;
  Kernel<DequantizeJob> dequantize;
  Kernel<ConjugateJob> conjugate;
  Kernel<SelectJob> select;
  Kernel<PackJob> pack;
  Kernel<UnpackJob> unpack;
  Kernel<TimeCodeJob> time_code;
  Kernel<AttentionJob> attention;
};

/// Expands `X(name)` for each kernel, in the table's order.
// clang-format off
#define SLIMSTEP_FOR_EACH_KERNEL(X)                                                         \
  X(generate) X(reduce) X(sketch) X(moments) X(scales) X(update) X(adamw) X(adafactor)      \
  X(slim) X(clip) X(recode) X(decode) X(dequantize) X(conjugate) X(select) X(pack)   \
  X(unpack) X(time_code) X(attention)
// clang-format on

/// Every instruction set that this processor runs, slowest first.
std::vector<const Backend*> cpu_backends();

/// The fastest of them, or the one that SLIMSTEP_CPU names.
const Backend& cpu_backend();

/// Defined only in a build with CUDA.
const Backend& cuda_backend();

}  // namespace slimstep::kernels
