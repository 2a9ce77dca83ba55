// Only copies and our own kernels run on the device: starting cuBLAS or torch's kernels would take
// longer than all of this. torch's generator is not used either.
#include "csrc/ops/self_check.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <c10/core/DeviceGuard.h>
#include <torch/version.h>

#include <mutex>
#include <set>

#include "csrc/ops/trial.h"
#include "kernels/partition.h"

namespace slimstep::ops {
namespace {

using kernels::Backend;
using kernels::Shard;
using kernels::Side;

// The updates are as large as the weights, so that they stand out from the rounding of any format.
constexpr kernels::AdamScalars kProbeAdam{0.8F, 0.2F, 0.9F, 0.1F, 0.3F};
constexpr kernels::StepScalars kProbeStep{0.5F, 0.1F};

/// Gives a job its arrays, with the same values on every device, and keeps them to be compared.
class Probe {
 public:
  Probe(Device device, Shard shard, at::ScalarType type)
      : device(device), shard(shard), type(type) {}

  /// Between `least` and `most`, in no pattern.
  void* values(std::int64_t count, at::ScalarType stored, double least, double most) {
    const double phase = 0.37 + static_cast<double>(compared.size());
    const at::Tensor unit = at::arange(count, at::kDouble).square().add(phase).sin().add(1).div(2);
    return compared.emplace_back(unit.mul(most - least).add(least).to(stored).to(device.id))
        .data_ptr();
  }

  float* floats(std::int64_t count, double least = -1, double most = 1) {
    return static_cast<float*>(values(count, at::kFloat, least, most));
  }
  float* norms(std::int64_t count) { return floats(count, 0.5, 2); }
  float* flag() { return floats(1, 0, 0); }

  /// Zeros, in which backends may leave what they like.
  template <class T>
  T* scratch(std::int64_t count = 1) {
    const at::Tensor zeros = at::zeros({count, sizeof(T)}, at::kByte);
    return static_cast<T*>(held_.emplace_back(zeros.to(device.id)).data_ptr());
  }

  kernels::Input gradient() {
    void* data = values(shard.size(), type == at::kByte ? at::kBFloat16 : type, -1, 1);
    return {data, dtype_of(compared.back())};
  }

  kernels::Weights weights() {
    if (type != at::kByte) {
      const kernels::Input floats = gradient();
      return {.data = const_cast<void*>(floats.data), .dtype = floats.dtype};
    }
    return {.data = values(shard.size(), at::kByte, 0, 255),
            .ranges = ranges(kernels::Runs(shard.rows, shard.cols).count())};
  }

  kernels::AffineRange* ranges(std::int64_t count) {
    return static_cast<kernels::AffineRange*>(values(2 * count, at::kFloat, 0.002, 0.004));
  }

  /// In 8 bits if asked or beside int8 weights, and otherwise in fp32 or bf16.
  kernels::Moments moments(bool has_8_bits = false) {
    using enum kernels::StateFormat;
    const std::int64_t count = shard.size();
    if (type != at::kByte && !has_8_bits) {
      const at::ScalarType stored = type == at::kFloat ? at::kFloat : at::kBFloat16;
      return {.first = values(count, stored, -1, 1),
              .second = values(count, stored, 0.1, 1),
              .format = type == at::kFloat ? F32 : BF16};
    }
    const std::int64_t runs = kernels::Runs(shard.rows, shard.cols).count();
    const kernels::Moments codes{
        .first = values(count, at::kChar, -127, 127),
        .second = values(count, at::kByte, 1, 255),
        .scales = static_cast<kernels::MomentScales*>(repeated({1, 1, 0.1}, runs)),
        .format = Int8};
    return codes;
  }

  const Device device;
  const Shard shard;
  const at::ScalarType type;  ///< Of the weights. Bytes are int8 weights.
  std::vector<at::Tensor> compared;

 private:
  void* repeated(std::initializer_list<double> pattern, std::int64_t count) {
    const at::Tensor rows = at::tensor(at::ArrayRef(pattern), at::kFloat).repeat({count});
    return compared.emplace_back(rows.to(device.id)).data_ptr();
  }

  std::vector<at::Tensor> held_;
};

void probe_generate(Probe& probe) {
  for (const auto distribution : {kernels::Distribution::Normal, kernels::Distribution::Sign}) {
    probe.device.run_one(&Backend::generate, {.distribution = distribution,
                                              .key = 7,
                                              .count = probe.shard.cols,
                                              .out = probe.floats(probe.shard.cols)});
  }
}

template <std::int64_t kRank>
void probe_projection(Probe& probe) {
  const Shard& shard = probe.shard;
  for (const Side side : {Side::Right, Side::Left}) {
    const std::int64_t runs = kernels::ceil_div(shard.reduced(side), kRank);
    kernels::ReduceJob job{
        .gradient = probe.gradient(),
        .shard = shard,
        .side = side,
        .rank = kRank,
        .factors = probe.floats(shard.reduced(side)),
        .shifts = static_cast<std::int32_t*>(probe.values(runs, at::kInt, 0, kRank - 1)),
        .projected = probe.floats(shard.channels(side) * kRank),
        .squared_norms = probe.norms(shard.channels(side)),
        .skipped = probe.flag()};
    job.partials = probe.scratch<float>(kernels::partial_floats(job));
    probe.device.run_one(kRank == 1 ? &Backend::reduce : &Backend::sketch, job);
  }
}

void probe_moments(Probe& probe) {
  probe.device.run_one(&Backend::moments, {.values = probe.floats(probe.shard.size()),
                                           .shard = probe.shard,
                                           .moments = probe.moments(),
                                           .adam = kProbeAdam,
                                           .skipped = probe.flag()});
}

void probe_scales(Probe& probe) {
  const std::int64_t channels = probe.shard.cols;
  probe.device.run_one(&Backend::scales, {.channels = channels,
                                          .input_norms = probe.norms(channels),
                                          .direction_norms = probe.norms(channels),
                                          .gradient_norms = probe.norms(channels),
                                          .totals = probe.scratch<kernels::NormTotals>(),
                                          .scales = probe.norms(channels),
                                          .update_norm = probe.norms(1),
                                          .skipped = probe.flag()});
}

void probe_update(Probe& probe) {
  for (const Side side : {Side::Right, Side::Left}) {
    probe.device.run_one(&Backend::update, {.weights = probe.weights(),
                                            .direction = probe.gradient(),
                                            .shard = probe.shard,
                                            .side = side,
                                            .scales = probe.norms(probe.shard.channels(side)),
                                            .step = kProbeStep,
                                            .skipped = probe.flag()});
  }
}

void probe_adamw(Probe& probe) {
  for (const bool has_8_bits : {false, true}) {
    probe.device.run_one(&Backend::adamw, {.weights = probe.weights(),
                                           .gradient = probe.gradient(),
                                           .shard = probe.shard,
                                           .moments = probe.moments(has_8_bits),
                                           .adam = kProbeAdam,
                                           .step = kProbeStep,
                                           .skipped = probe.flag()});
  }
}

void probe_adafactor(Probe& probe) {
  const Shard& shard = probe.shard;
  kernels::AdafactorJob job{.input = probe.gradient(),
                            .shard = shard,
                            .batch_rows = shard.rows,
                            .row_moments = probe.norms(shard.rows),
                            .col_moments = probe.norms(shard.cols),
                            .row_factors = probe.scratch<float>(shard.rows),
                            .col_factors = probe.scratch<float>(shard.cols),
                            .beta2 = kProbeAdam.beta2,
                            .one_minus_beta2 = kProbeAdam.one_minus_beta2,
                            .lr = kProbeStep.size,
                            .momentum = {},
                            .step = probe.scratch<kernels::StepScalars>(),
                            .weights = probe.weights(),
                            .skipped = probe.flag()};
  job.partials = probe.scratch<float>(kernels::adafactor_parts(job));
  probe.device.run_one(&Backend::adafactor, job);
}

void probe_conjugate(Probe& probe) {
  kernels::ConjugateJob job{.gradient = probe.gradient(),
                            .shard = probe.shard,
                            .moments = probe.moments(),
                            .totals = probe.scratch<kernels::ConjugateTotals>(),
                            .lambda = probe.floats(1),
                            .max_lambda = 1,
                            .skipped = probe.flag()};
  job.moments.second = nullptr;
  job.partials = probe.scratch<float>(2 * kernels::conjugate_parts(job));
  probe.device.run_one(&Backend::conjugate, job);
}

void probe_slim(Probe& probe) {
  const Shard& shard = probe.shard;
  probe.device.run_one(&Backend::slim,
                       {.weights = probe.weights(),
                        .gradient = probe.gradient(),
                        .clip = {probe.floats(1, 0.5, 0.5)},
                        .shard = shard,
                        .row_averages = probe.norms(shard.rows),
                        .col_averages = probe.norms(shard.cols),
                        .history = reinterpret_cast<kernels::SlimHistory*>(probe.floats(3, 0.5, 1)),
                        .beta2 = kProbeAdam.beta2,
                        .one_minus_beta2 = kProbeAdam.one_minus_beta2,
                        .step = kProbeStep,
                        .row_sums = probe.scratch<float>(shard.rows),
                        .col_sums = probe.scratch<float>(shard.cols),
                        .partials = probe.scratch<float>(kernels::slim_bands(shard) * shard.cols),
                        .skipped = probe.flag()});
}

void probe_clip(Probe& probe) {
  probe.device.run_one(&Backend::clip, {.squares = probe.norms(probe.shard.cols),
                                        .count = probe.shard.cols,
                                        .so_far = probe.scratch<kernels::NormSoFar>(),
                                        .factor = probe.floats(1)});
}

void probe_recode(Probe& probe) {
  const std::int64_t count = probe.shard.size();
  probe.device.run_one(&Backend::recode,
                       {.from = probe.moments(),
                        .to = {.first = probe.floats(count), .second = probe.floats(count)},
                        .count = count});
}

void probe_decode(Probe& probe) {
  const std::int64_t runs = kernels::ceil_div(probe.shard.size(), kernels::kRunLength);
  void* codes = probe.values(runs * kernels::kHalfRun, at::kByte, 0, 255);
  probe.device.run_one(&Backend::decode, {.codes = static_cast<std::uint8_t*>(codes),
                                          .ranges = probe.ranges(runs),
                                          .count = probe.shard.size(),
                                          .out = probe.floats(probe.shard.size())});
}

void probe_dequantize(Probe& probe) {
  if (probe.type != at::kByte) return;
  probe.device.run_one(&Backend::dequantize, {.from = probe.weights(),
                                              .rows = probe.shard.rows,
                                              .cols = probe.shard.cols,
                                              .out = probe.floats(probe.shard.size())});
}

/// Room for a code that rounds the other way, and for sums in another order.
double allowed_error(const at::Tensor& expected) {
  if (!expected.is_floating_point()) return 2;
  return expected.abs().max().item<double>() * (expected.scalar_type() == at::kFloat ? 1e-3 : 2e-2);
}

void compare_with_cpu(const char* kernel, void (*run)(Probe&), Probe tried) {
  Probe trusted({at::kCPU, &kernels::cpu_backend(), {}}, tried.shard, tried.type);
  run(tried);
  run(trusted);
  for (std::size_t array = 0; array < trusted.compared.size(); ++array) {
    const at::Tensor& expected = trusted.compared[array];
    const at::Tensor actual = tried.compared[array].cpu().to(at::kDouble);
    const auto error = actual.sub(expected).abs().max().item<double>();
    if (error <= allowed_error(expected)) continue;
    std::string build;
    for (const auto& [name, value] : build_details()) build += c10::str(", ", name, " ", value);
    TORCH_CHECK(false, "slimstep's CUDA kernels failed their self-check on ", tried.device.id,
                ", so this step has changed nothing. Please report this message with the output of "
                "`slimstep check` and `nvidia-smi`. Kernel '",
                kernel, "', ", tried.shard.rows, "x", tried.shard.cols, " ", tried.type,
                " weights: array ", array, " is off by ", error, " from the CPU's, where ",
                allowed_error(expected), " is allowed. Built with torch ", TORCH_VERSION, build);
  }
}

}  // namespace

void self_check(const Device& device) {
  if (std::string_view(device.backend->name) != "cuda") return;
  static std::mutex mutex;
  static std::set<std::pair<const Backend*, c10::DeviceIndex>> passed;
  const std::lock_guard lock(mutex);
  if (passed.contains({device.backend, device.id.index()})) return;

  const std::pair<const char*, void (*)(Probe&)> probes[] = {{"generate", probe_generate},
                                                             {"reduce", probe_projection<1>},
                                                             {"sketch", probe_projection<8>},
                                                             {"moments", probe_moments},
                                                             {"scales", probe_scales},
                                                             {"update", probe_update},
                                                             {"adamw", probe_adamw},
                                                             {"adafactor", probe_adafactor},
                                                             {"conjugate", probe_conjugate},
                                                             {"recode", probe_recode},
                                                             {"decode", probe_decode},
                                                             {"dequantize", probe_dequantize},
                                                             {"slim", probe_slim},
                                                             {"clip", probe_clip}};
  const c10::DeviceGuard guard(device.id);
  for (const auto& [kernel, run] : probes) {
    // Aligned rows and odd ones take different kernels, and in two families so do whole runs.
    std::vector shards{Shard::whole(8, 264), Shard::whole(9, 277)};
    if (run == probe_adamw || run == probe_adafactor) shards.push_back(Shard::whole(5, 512));
    for (const Shard& shard : shards) {
      for (const at::ScalarType type : {at::kFloat, at::kBFloat16, at::kHalf, at::kByte}) {
        compare_with_cpu(kernel, run, Probe(device, shard, type));
      }
    }
  }
  passed.emplace(device.backend, device.id.index());
}

}  // namespace slimstep::ops
